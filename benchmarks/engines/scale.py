"""bayesjax on batches, many chains and large data. Each call binds afresh, inside its timing."""

from itertools import islice

import jax

import bayesjax as bj


class Engine:
    def __init__(self, case, **options):
        self.model, self.data = bj.model(case[0], **options), case[1]

    def loop(self, verb, count, marginal=False):
        if isinstance(self.data, dict):
            each = ({name: array[i] for name, array in self.data.items()} for i in range(count))
        else:
            each = ({"data": rows} for _, rows in islice(self.data.groupby("store"), count))
        return [_fitted(verb, self.model(**own), marginal) for own in each]

    def batch(self, verb, marginal=False):
        data = self.data if isinstance(self.data, dict) else {"data": self.data.groupby("store")}
        return _fitted(verb, self.model.batch(**data), marginal)

    def fit(self, verb, **options):
        return _answer(getattr(bj, verb)(self.model(**self.data), seed=0, **options))

    def hold(self):
        self.posterior = self.model(**self.data)
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.posterior.target().density))

    def gradients(self, position, count):
        for _ in range(count):
            self.posterior.gradient(position)


def _fitted(verb, posterior, marginal):
    return _answer(getattr(bj, verb)(bj.marginalize(posterior) if marginal else posterior, seed=0))


def _answer(result):
    return result.params if hasattr(result, "params") else result.draws
