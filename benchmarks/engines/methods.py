"""bayesjax's further methods, with their defaults. Each call binds the model afresh."""

import numpy as np

import bayesjax as bj


class Engine:
    def __init__(self, case):
        self.model, self.data = case

    def _bind(self):
        return bj.model(self.model)(**self.data)

    def run(self, method, seed):
        if method in ("bfgs", "gd"):
            return bj.find_map(self._bind(), method=method, seed=seed).params["beta"]
        if method in ("importance", "nested", "bridge"):
            source = self.fit if method == "bridge" else self._bind()
            found = bj.evidence(source, method=method, seed=seed)
            return found.log_evidence, found.error
        verb = bj.variational if method in ("full-rank", "mean-field") else bj.metropolis
        return verb(self._bind(), method=method, seed=seed).draws["beta"]

    def nuts(self):
        self.fit = bj.nuts(self._bind(), seed=0)
        return self.fit.draws["beta"]

    def mapped(self, folder, method):
        data = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in "xy"}
        mode = bj.find_map(bj.model(self.model)(**data), method=method, seed=0)
        return mode.params["beta"], method == "newton" and mode.standard_errors["beta"]
