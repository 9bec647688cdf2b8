"""Linear algebra for whitening: factors of covariance matrices."""
