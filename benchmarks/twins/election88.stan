data {
  int<lower=0> N;
  int<lower=0> K;
  int<lower=0> sizes_a;
  int<lower=0> sizes_b;
  int<lower=0> sizes_c;
  int<lower=0> sizes_d;
  int<lower=0> sizes_e;
  array[N] int<lower=1, upper=sizes_a> groups_a;
  array[N] int<lower=1, upper=sizes_b> groups_b;
  array[N] int<lower=1, upper=sizes_c> groups_c;
  array[N] int<lower=1, upper=sizes_d> groups_d;
  array[N] int<lower=1, upper=sizes_e> groups_e;
  matrix[N, K] x;
  array[N] int<lower=0, upper=1> y;
}
parameters {
  vector[K] beta;
  real<lower=0, upper=100> sigma_a;
  real<lower=0, upper=100> sigma_b;
  real<lower=0, upper=100> sigma_c;
  real<lower=0, upper=100> sigma_d;
  real<lower=0, upper=100> sigma_e;
  vector[sizes_a] a;
  vector[sizes_b] b;
  vector[sizes_c] c;
  vector[sizes_d] d;
  vector[sizes_e] e;
}
model {
  beta ~ normal(0, 100);
  a ~ normal(0, sigma_a);
  b ~ normal(0, sigma_b);
  c ~ normal(0, sigma_c);
  d ~ normal(0, sigma_d);
  e ~ normal(0, sigma_e);
  y ~ bernoulli_logit_glm(x, a[groups_a] + b[groups_b] + c[groups_c] + d[groups_d] + e[groups_e],
                          beta);
}
