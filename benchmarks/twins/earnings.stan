data {
  int<lower=0> N;
  vector[N] height;
  vector[N] y;
}
transformed data {
  matrix[N, 2] x = append_col(ones_vector(N), height);
}
parameters {
  vector[2] beta;
  real<lower=0> sigma;
}
model {
  y ~ normal_id_glm(x, 0, beta, sigma);
}
