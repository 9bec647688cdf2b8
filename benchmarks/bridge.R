# Bridge sampling for the logistic regression of `methods.py`: seconds, estimate and error.
# Arguments: CSV files of the data (response first) and of posterior draws.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(bridgesampling))
table <- as.matrix(read.csv(arguments[1], header = FALSE))
draws <- as.matrix(read.csv(arguments[2], header = FALSE))
x <- table[, -1]
signs <- 2 * table[, 1] - 1
density <- function(beta, data) {
  sum(plogis(signs * (x %*% beta), log.p = TRUE)) + sum(dnorm(beta, 0, 2.5, log = TRUE))
}
bounds <- setNames(rep(Inf, ncol(draws)), colnames(draws))
for (round in 1:2) {
  seconds <- system.time(found <- bridge_sampler(
    draws, log_posterior = density, data = NULL, lb = -bounds, ub = bounds, silent = TRUE
  ))[["elapsed"]]
  cat(seconds, found$logml, sqrt(error_measures(found)$re2), "\n")
}
