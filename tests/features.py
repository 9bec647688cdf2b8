"""What a model computes from its arguments, read from its trace without compiling anything."""

import numpy as np

import bayesjax as bj
from bayesjax import dist


def model_of(feature):
    """A model that observes zeros around `feature(b, *args)`, where `b` is a parameter."""

    def function(*args):
        mean = bj.deterministic("mean", feature(bj.sample("b", dist.Normal()), *args))
        bj.sample("y", dist.Normal(mean), obs=np.zeros(mean.shape))

    return bj.model(function)


def mean_of(posterior):
    """The feature at b = 1."""
    return posterior.target().model.params(np.ones(1))["mean"]


def computed(feature, *args):
    return mean_of(model_of(feature)(*args))


def assert_computes(expected, feature, *args):
    np.testing.assert_allclose(
        computed(feature, *args), np.asarray(expected, float), 1e-12, 1e-14, strict=True
    )


def traces(feature, *args):
    """How many times binding runs the model."""
    calls = []
    model_of(lambda *given: calls.append(1) or feature(*given))(*args)
    return len(calls)
