"""bayesjax on batches, many chains and large data. Each call binds afresh, inside its timing."""

import jax

import bayesjax as bj


class Engine:
    def __init__(self, case, **options):
        self.model, self.data = bj.model(case[0], **options), case[1]

    def loop(self, verb, count):
        each = ({name: array[i] for name, array in self.data.items()} for i in range(count))
        return [_answer(getattr(bj, verb)(self.model(**own), seed=0)) for own in each]

    def batch(self, verb):
        return _answer(getattr(bj, verb)(self.model.batch(**self.data), seed=0))

    def fit(self, verb, **options):
        return _answer(getattr(bj, verb)(self.model(**self.data), seed=0, **options))

    def hold(self):
        self.posterior = self.model(**self.data)
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.posterior.target().density))

    def gradients(self, position, count):
        for _ in range(count):
            self.posterior.gradient(position)


def _answer(result):
    return result.params if hasattr(result, "params") else result.draws
