data {
  int<lower=0> N;
  int<lower=0> K;
  matrix[N, K] lags;
  vector[N] y;
}
parameters {
  real alpha;
  vector[K] beta;
  real<lower=0> sigma;
}
model {
  alpha ~ normal(0, 10);
  beta ~ normal(0, 10);
  sigma ~ cauchy(0, 2.5);
  y ~ normal_id_glm(lags, alpha, beta, sigma);
}
