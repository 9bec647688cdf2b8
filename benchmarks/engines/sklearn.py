"""scikit-learn's unpenalised GLMs with the `newton-cholesky` solver."""

import numpy as np
from sklearn.linear_model import LogisticRegression, PoissonRegressor


class Engine:
    def __init__(self, problem):
        self.family, self.x, self.y = problem.name, problem.data["x"], problem.data["y"]

    def mode(self, seed, tolerance):
        options = {"solver": "newton-cholesky", "fit_intercept": False, "tol": tolerance}
        if self.family == "logistic":
            estimator = LogisticRegression(C=np.inf, **options)
        else:
            estimator = PoissonRegressor(alpha=0, **options)
        return {"beta": estimator.fit(self.x, self.y).coef_.ravel()}
