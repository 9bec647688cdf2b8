"""bayesjax on a mixed model. Every call binds and analyses the model afresh, inside its timing."""

import bayesjax as bj


class Engine:
    def __init__(self, case):
        self.model, self.data = case

    def mode(self, seed):
        return bj.find_map(bj.marginalize(bj.model(self.model)(**self.data)), seed=seed).log_density
