data {
  int<lower=0> N;
  vector[N] y;
}
parameters {
  simplex[2] theta1;
  simplex[2] theta2;
  positive_ordered[2] mu;
}
model {
  matrix[2, N] log_emission;
  for (state in 1 : 2) {
    log_emission[state] = -0.5 * square(y' - mu[state]);
  }
  mu ~ normal([3, 10], 1);
  target += hmm_marginal(log_emission, append_row(theta1', theta2'), [0.5, 0.5]');
}
