"""bayesjax with its defaults. Every method binds the model afresh, inside its timing."""

import bayesjax as bj


class Engine:
    def __init__(self, problem, optimize=True, cache=None):
        if cache is not None:
            bj.enable_cache(cache)
        self.model, self.data, self.optimize = problem.model(), problem.data, optimize

    def _bind(self):
        return bj.model(self.model, optimize=self.optimize)(**self.data)

    def compile(self):
        """Nothing: compiling is part of the first fit."""

    def nuts(self, seed):
        return dict(bj.nuts(self._bind(), seed=seed, progress=False).draws)

    def mode(self, seed, method="auto", standard_errors=False):
        mode = bj.find_map(self._bind(), method=method, seed=seed)
        if standard_errors:
            dict(mode.standard_errors)  # They are computed on demand.
        return dict(mode.params)

    def laplace(self, seed, corrected=False):
        fit = bj.laplace(self._bind(), seed=seed)
        return dict((fit.corrected() if corrected else fit).draws)
