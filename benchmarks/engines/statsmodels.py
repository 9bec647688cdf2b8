"""statsmodels' discrete models with Newton's method, which also gives standard errors."""

from statsmodels.discrete.discrete_model import Logit, Poisson


class Engine:
    def __init__(self, problem):
        self.family = {"logistic": Logit, "poisson": Poisson}[problem.name]
        self.x, self.y = problem.data["x"], problem.data["y"]

    def mode(self, seed, tolerance):
        model = self.family(self.y, self.x, check_rank=False)
        return {"beta": model.fit(method="newton", tol=tolerance, disp=False).params}
