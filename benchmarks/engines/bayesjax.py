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

    def counted_nuts(self, seed):
        """The draws, and the gradients and divergences after warm-up."""
        self.fit = fit = bj.nuts(self._bind(), seed=seed, progress=False)
        gradients = int(fit.sample_stats["n_steps"].sum()) * fit.diagnostics.thinning
        return dict(fit.draws), {"gradients": gradients, "divergences": fit.diagnostics.divergences}

    def more_draws(self, draws):
        """Continue the chains of `counted_nuts`, and return the fit's length."""
        return len(bj.nuts(self.fit, draws=draws, progress=False).sample_stats["n_steps"][0])

    def mode(self, seed, method="auto", standard_errors=False):
        mode = bj.find_map(self._bind(), method=method, seed=seed)
        if standard_errors:
            dict(mode.standard_errors)  # They are computed on demand.
        return dict(mode.params)

    def laplace(self, seed, corrected=False):
        fit = bj.laplace(self._bind(), seed=seed)
        return dict((fit.corrected() if corrected else fit).draws)
