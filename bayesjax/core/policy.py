"""Every choice between algorithms, and every budget, made by counted cost.

The unit is one array element touched, about 2.5 ns. No clock is read, so one seed gives one result.
A choice here changes how long a fit takes, and never what is checked.
"""

from __future__ import annotations

import jax
import numpy as np

from bayesjax.core.density import Density
from bayesjax.runtime.compat import Joining

_CALL = 400  # what a gradient costs beyond its arrays
_SOLVER = 3e4  # A model without forward mode may hold an adaptive solver, of uncounted steps.
_COMPILING = 4e9  # to compile, fit and try other coordinates: ten seconds of one core
_BINDING = 4e6  # to trace, check and rewrite a small model
_ABSTRACT = 2  # Data that are variables count as work both where they are made and read.
_HOST_STEP = 2e5  # a call of compiled code from NumPy, with a step of a search around it


def gradient_cost(density: Density) -> float:
    return density.traits.work + _CALL + _SOLVER * (density.traits.second != "forward")


def _data_size(density: Density) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(density.function))


def _affords_hessian(density: Density, gradients: float, spare: float) -> bool:
    """Whether to form and factor the Hessian costs no more than so many gradients, plus a `spare`
    amount that nobody would notice."""
    each, size = gradient_cost(density), density.size
    return size * each + size**3 / 3 <= gradients * each + spare


def by_differences(density: Density) -> bool:
    """Whether NUTS should find its start with Hessians from differences of its kernel's gradient,
    and so compile no solver. Twenty of them cost a tenth of the sampling, or under 50 ms. Rounding
    to float32 would swamp the differences. A large density has faster ways, if they repay their
    compiling."""
    traits = density.traits
    if traits.large and (traits.accelerated or search_effort(density) > 1e9):
        return False
    return not traits.single and _affords_hessian(density, 64 if traits.large else 160, 1e6)


def newton_throughout(density: Density) -> bool:
    """Whether ten Hessians cost less than the 500 gradients that L-BFGS and its checks take. A
    streamed density forms its Hessian in one pass."""
    return density.traits.thins or _affords_hessian(density, 50, 1e5)


def dense_hessian(density: Density) -> bool:
    """Whether to factor the Hessian costs less than to solve by conjugate gradients."""
    return _affords_hessian(density, 500, 5e7)


def dense_hessian_at_need(density: Density) -> bool:
    """Whether it is worth seconds for each step, where conjugate gradients have failed."""
    return _affords_hessian(density, 2000, 3e9)


def marginal_start(density: Density) -> bool:
    """Whether the mode of this marginal density is cheap enough to start NUTS from."""
    return _affords_hessian(density, 100, 1e6)


def affords_nodes(marginal: Density) -> bool:
    """Whether to integrate over so many hyperparameters. Hundreds leave little hope of even
    weights, so their Hessian must not also take minutes."""
    return marginal.size <= 200 or marginal.size * gradient_cost(marginal) < 2e10


def marginal_batches(marginal: Density, entries: int) -> tuple[int, int]:
    """How many positions one call should take, for a factor of so many entries, and how many NumPy
    should stack. A few would not repay the compiling of a loop over them."""
    count = 20 * _HOST_STEP / gradient_cost(marginal)
    call = int(min(count, 2**17 / entries, 64))
    return (call, call) if call >= 8 else (1, 8 * min(2**16 // entries, 2) or 1)


def chords(factoring: int, step: int) -> int:
    """How many further steps an inner search should take with each factor, given the work of that
    and of a step. A few spare about half of the factors."""
    return 6 if factoring > 8 * (step + _HOST_STEP) else 0


def interprets(uses: int, elements: int, operations: int = 300) -> bool:
    """Whether so many runs of a graph in NumPy, where an element takes half a unit longer, add
    less than the two milliseconds that each of its operations takes to compile."""
    return uses * elements / 2 < 8e5 * operations


def host_batch(density: Density) -> int:
    """How many gradients one call should take, where the host drives a search. Threads share the
    calls, so each is long enough to hide its own cost, and no longer."""
    return int(np.clip(min(10 * _HOST_STEP / gradient_cost(density), 2**14 / density.size), 2, 256))


def transports_first(density: Density, has_field: bool, rescales: bool) -> bool:
    """Whether to try a transport before the model's own coordinates. In those a small model needs
    no more compiling, and a Hessian suits one that has no funnel. If it `rescales` the whole field,
    that compiles sooner, and will do where sampling takes seconds."""
    if by_differences(density) or (rescales and sampling_cost(density) < _COMPILING):
        return False
    return has_field or not dense_hessian(density)


def affords_transport(marginal: Density, budget: float) -> bool:
    """It is fitted from thirty or so values of the `marginal`. Nobody would notice a second."""
    return 30 * gradient_cost(marginal) <= budget + 4e8


def transport_rank(density: Density, entries: int) -> int:
    """How many ways a factor of so many entries may vary, for a quarter of a gradient's cost."""
    return int(np.clip((1.5 * gradient_cost(density) + 3e4) // max(entries, 1) - 1, 1, 8))


def transported_cost(work: float, size: int, error: float = 0.0) -> float:
    """Of a default NUTS fit in a transport. Its `error` is a Fisher divergence, which lengthens
    the trajectories about in proportion."""
    return 2000 * 10 * (1 + error) * (work + _CALL + 20 * size)


def repays_compiling(saving: float) -> bool:
    return saving > _COMPILING / 4


def expected_cost(density: Density, gradients: float) -> float:
    """Of a default NUTS fit, which takes so many `gradients` for each effective draw."""
    return 2000 * gradients * _leapfrog_cost(density)


def is_worth_trying(cost: float, density: Density, compiles: bool) -> bool:
    """Whether other coordinates may save more of this expected cost than they take to try.
    `density` is the model's own. Few coordinates are so good as to leave under forty gradients for
    each effective draw."""
    return cost > expected_cost(density, 40) + (_COMPILING if compiles else _COMPILING / 100)


def gradients_before_a_rival(density: Density) -> float:
    """So many cost a tenth of what it does to try other coordinates."""
    return _COMPILING / 10 / _leapfrog_cost(density)


def newton_steps(density: Density) -> int:
    """So that the search for a start costs a tenth of the sampling, or a quarter of a second. A
    step takes a product with the Hessian for each coordinate, or a few hundred. A streamed density
    forms its Hessian in one pass."""
    step = 2 * min(1 if density.traits.thins else density.size, 500) * gradient_cost(density)
    return int(np.clip((0.1 * sampling_cost(density) + 1e8) / step, 4, 50))


def stacks(density: Density) -> bool:
    """Whether many data sets can share a warm-up, each with a dense metric and plain steps."""
    return _affords_hessian(density, 100, 4e5)


def searches_in_step(density: Density) -> bool:
    """Whether all the searches of a batch should take Newton's steps at once. Each step then pays
    for an eigendecomposition too, which on a CPU only a few coordinates can afford."""
    return stacks(density) and (density.traits.accelerated or density.size <= 8)


def repays_rewriting(abstract: Density, own: Density, gradients: float, compiles: bool) -> bool:
    """Whether a data set of a batch saves more on so many gradients of its `own` density than it
    costs to bind it, which is about ten milliseconds, and perhaps to compile it."""
    saving = gradients * (gradient_cost(abstract) - _ABSTRACT * gradient_cost(own))
    return saving > (_COMPILING / 4 if compiles else _BINDING)


def repays_stacking(count: int, is_nested: bool) -> bool:
    """Whether so many hierarchical data sets save the five seconds more that their common programs
    take to compile. Each is spared its binding and its search, which is longer if that `is_nested`
    and so runs in NumPy."""
    return count * (15 if is_nested else 5) * _BINDING > _COMPILING / 2


def length_cuts(lengths: np.ndarray, row: float, is_stacked: bool) -> list[int]:
    """Where to divide data sets of these sorted lengths, so that each part is padded only to its
    own longest. A `row` costs so much in one fit. Each cut must save more than it takes to compile
    and bind again, and for stacked data sets more than stacking spares them."""
    savings = np.arange(1, len(lengths) + 1) * (lengths[-1] - lengths) * row
    price = _COMPILING if is_stacked else _COMPILING / 4
    if savings.max() <= price + len(lengths) * _BINDING * (15 if is_stacked else 1):
        return []
    cut = int(savings.argmax()) + 1
    below, above = (length_cuts(part, row, is_stacked) for part in np.split(lengths, [cut]))
    return [*below, cut, *(cut + own for own in above)]


def integrates_together(density: Density, products: int, block: int) -> bool:
    """Whether hundreds of inner Hessians, each of so many `products` and with dense blocks of this
    size, cost less than a single fit takes to find and order its sparse one."""
    return products * gradient_cost(density) + block**3 / 3 < 4e5


def dense_metric(density: Density, whitened: bool = False) -> bool:
    """Whether its product costs little beside the data that a gradient reads, and its estimation
    little beside the sampling. For a density that is `whitened` already, it must cost nothing."""
    data, size = _data_size(density), density.size
    return (
        size**2 <= 1e4 + 2 * data * (not whitened)
        and size**3 <= 2000 * gradient_cost(density) + 1e6
    )


def chains(density: Density) -> int:
    """A GPU that one gradient leaves idle runs many chains for the price of a few."""
    return 64 if density.traits.accelerated and density.traits.work < 1_000_000 else 4


def pairs_chains(density: Density) -> bool:
    """Whether two chains should share each pass over streamed data, beyond a cache of 32 MB.
    Both gradients then cost 1.35 times one. More in a pass would leave a laptop's cores idle."""
    return density.traits.thins and _data_size(density) > 2**22


def search_effort(density: Density) -> float:
    """About what one step of a search costs."""
    return density.size * density.traits.work


def pairs_of_starts(density: Density, nested: bool) -> int:
    """The further starts of a search. A `nested` density runs a search of its own each time."""
    if nested:
        return int(density.traits.work <= 500_000)
    effort = search_effort(density)
    return 4 if effort < 1e6 and newton_throughout(density) else 2 if effort < 1e7 else 1


def rounds_of_starts(density: Density) -> int:
    """At most, where modes of unequal height suggest that there are more."""
    return 3 if search_effort(density) < 1e6 else 1


def _leapfrog_cost(density: Density) -> float:
    return gradient_cost(density) + 20 * density.size


def sampling_cost(density: Density) -> float:
    """Of a default NUTS fit, if the posterior is as easy as a Gaussian."""
    return 4200 * 3 * density.size**0.25 * _leapfrog_cost(density)


def joining(density: Density) -> Joining:
    """Of the kernel of one chain. The chains have a thread each, and only a large density repays
    more. It is flat, and compiles a sixth sooner, if its arrays together are too small to keep it
    from being one function; a trajectory holds about a hundred vectors."""
    if density.traits.large:
        return Joining.LOOPS
    return Joining.FLAT if density.traits.work + 100 * density.size < 2**16 else Joining.WHOLE


def full_kernel(density: Density) -> bool:
    """Whether NUTS should be able to split its steps and warp its coordinates from the start. That
    is slower to compile, and long steps linger in stiff tails. So where sampling takes seconds,
    smaller steps come first."""
    return sampling_cost(density) > _COMPILING


def gradients_worth_a_warp(density: Density, is_compiled: bool) -> float:
    """For each effective draw, above which a warp may save more than it costs to fit and compile.
    Few leave under four."""
    return 4 + _COMPILING / (8 if is_compiled else 3) / expected_cost(density, 1)


def block_moves(density: Density, work: int) -> int:
    """How many moves of a block, whose density takes this `work`, cost about half a transition.
    They are shorter, build no tree and stay in the cache. Zero if they are too few to matter."""
    moves = int(min(1.5 * _leapfrog_cost(density) / (work + _CALL), 48))
    return moves if moves >= 8 else 0


def trial_lengths(density: Density, searches: int) -> int:
    """How many lengths of its step each search can try for the price of the calls that this
    spares. Fewer than three would not bracket it."""
    count = int(4 * _HOST_STEP / (searches * _leapfrog_cost(density)))
    return max(count, 3) if count else 1


def newton_from_all_starts(density: Density) -> bool:
    """Whether the Hessians of ten starts cost less than the further steps that L-BFGS takes."""
    return (density.size - 2) * _leapfrog_cost(density) + 3 * density.size**3 < _HOST_STEP


def pairs_before_chains(density: Density) -> int:
    """Of the starts that look for other modes, half of which are those of dispersed chains. There
    are more where they add little to a step on the host, or where at a hundred gradients each they
    cost a fiftieth of the sampling."""
    leapfrog = _leapfrog_cost(density)
    if (8 + density.size**3 * newton_from_all_starts(density)) * leapfrog < _HOST_STEP / 10:
        return 8
    return int(np.clip(sampling_cost(density) / (50 * 200 * leapfrog), 4, 8))


def marginal_pairs(marginal: Density) -> int:
    """The same for a marginal density: more than four dispersed chains if they take a second."""
    return 4 if 100 * gradient_cost(marginal) < 4e8 else 2


def steps_of_starts(density: Density) -> int:
    """So that eight which never converge cost a twentieth of the sampling."""
    step = _HOST_STEP + 16 * _leapfrog_cost(density)
    return int(np.clip(0.05 * sampling_cost(density) / step, 50, 100))


def most_starts(density: Density) -> int:
    """Where they keep finding new modes, they may cost as much as the sampling, or 0.25 s."""
    start = 60 * (_leapfrog_cost(density) + 100 * density.size)
    return int(min((sampling_cost(density) + 1e8) / start, 600))


def starts_for_all_modes(density: Density) -> float:
    return 3e7 / (search_effort(density) + 1)


def refits(density: Density, gradients: int) -> int:
    """How many observations cross-validation may refit for, after a fit of so many gradients: as
    many as take about half a minute, or ten."""
    return int(np.clip(1e10 / (gradients * _leapfrog_cost(density) / 2 + 4e7), 10, 200))


def evaluations(density: Density, seconds: float, fewest: int, most: int) -> int:
    """How many values of the density, without its gradient, take about so long on a few cores."""
    return int(np.clip(2e9 * seconds / (density.traits.work + 1), fewest, most))


def growth_of_draws(values: int, sampling: float = 0.0) -> int:
    """How many times its draws a fit may make to settle a close comparison: what takes a second or
    two. Skewed tails often need four times, so only a slow fit is held to twice. Each of its
    `values` is stored, checked and sorted."""
    cost = 40 * values + sampling
    return int(np.clip(1e9 / cost, 4 if cost < _COMPILING else 2, 16))
