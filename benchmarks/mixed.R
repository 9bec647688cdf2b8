# Fit one mixed model by maximum likelihood, and print the seconds and log likelihood of each fit.
# Arguments: package, CSV file, formula, family, repeats.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(arguments[1], character.only = TRUE))
table <- read.csv(arguments[2])
formula <- as.formula(arguments[3])
for (round in seq_len(as.integer(arguments[5]))) {
  seconds <- system.time(fit <- if (arguments[1] == "glmmTMB") {
    glmmTMB(formula, table, family = arguments[4])
  } else if (arguments[4] == "gaussian") {
    lmer(formula, table, REML = FALSE)
  } else {
    glmer(formula, table, family = arguments[4])
  })[["elapsed"]]
  cat(sprintf("%.4f %.5f\n", seconds, logLik(fit)))
  if (seconds > 5) break
}
