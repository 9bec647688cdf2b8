data {
  int<lower=0> N;
  int<lower=0> K;
  int<lower=0> n_counties;
  array[N] int<lower=1, upper=n_counties> county;
  matrix[N, K] x;
  vector[N] y;
}
parameters {
  real mu_alpha;
  real<lower=0> sigma_alpha;
  real<lower=0> sigma_y;
  vector[K] beta;
  vector[n_counties] alpha_raw;
}
transformed parameters {
  vector[n_counties] alpha = mu_alpha + sigma_alpha * alpha_raw;
}
model {
  mu_alpha ~ normal(0, 10);
  sigma_alpha ~ std_normal();
  sigma_y ~ std_normal();
  beta ~ normal(0, 10);
  alpha_raw ~ std_normal();
  y ~ normal_id_glm(x, alpha[county], beta, sigma_y);
}
