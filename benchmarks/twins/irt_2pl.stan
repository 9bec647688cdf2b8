data {
  int<lower=0> N; // items
  int<lower=0> K; // people
  array[N, K] int<lower=0, upper=1> y;
}
parameters {
  real<lower=0> sigma_theta;
  real<lower=0> sigma_a;
  real mu_b;
  real<lower=0> sigma_b;
  vector[K] theta;
  vector<lower=0>[N] a;
  vector[N] b;
}
model {
  sigma_theta ~ cauchy(0, 2);
  sigma_a ~ cauchy(0, 2);
  mu_b ~ normal(0, 5);
  sigma_b ~ cauchy(0, 2);
  theta ~ normal(0, sigma_theta);
  a ~ lognormal(0, sigma_a);
  b ~ normal(mu_b, sigma_b);
  for (i in 1 : N) {
    y[i] ~ bernoulli_logit(a[i] * (theta - b[i]));
  }
}
