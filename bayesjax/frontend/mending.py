"""What NumPyro's distributions do differently while a model is traced."""

from bayesjax.families import exact_distributions as mended

__all__ = ["mended"]
