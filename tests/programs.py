"""JAX programs that NumPyro can sample: each maps a positive number and six rows to six means."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback, sparse
from jax.experimental.ode import odeint
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from scipy import special

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def like(x):
    return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))


def complain(*_):
    raise AssertionError("An untaken branch ran.")


def never(x):
    return jax.pure_callback(complain, like(x), 0)


@program
def untaken_for_the_data(k, x):
    return k * lax.cond(jnp.any(x < 0), lambda: never(x), lambda: jnp.asarray(x))


@program
def untaken_for_the_parameter(k, x):
    return lax.cond(k < 0, lambda: never(x), lambda: k * x)


@program
def untaken_in_a_switch_in_a_scan(k, x):
    def step(level, row):
        level = lax.switch((level > 0).astype(int), [never, lambda _: level * row + k], row)
        return level, level

    return lax.scan(step, k, x / 4)[1]


@program
def untaken_in_a_custom_derivative(k, x):
    checked = jax.custom_jvp(lambda a: lax.cond(a < 0, never, jnp.sqrt, a))
    checked.defjvps(lambda tangent, root, _: tangent / (2 * root))
    return checked(k) * x


@program
def untaken_and_endless(k, x):
    def endless():
        return x * lax.while_loop(lambda count: count >= 0, lambda count: count + 1.0, 0.0)

    return lax.cond(k < 0, endless, lambda: k * x)


def newton_root(target):
    def improve(root):
        return (root + target / root) / 2

    return lax.while_loop(lambda root: abs(root**2 / target - 1) > 1e-14, improve, target + 1)


@program
def mapped_while(k, x):
    return jax.vmap(jax.vmap(newton_root))((k * x).reshape(2, 3)).ravel()


@program
def mapped_fori(k, x):
    def repeated(count, row):
        return lax.fori_loop(0, count, lambda i, total: total + k * row / (i + 1), 0.0)

    return jax.vmap(repeated)(np.arange(6), x)


@program
def mapped_odeint(k, x):
    def decay(start):
        return odeint(lambda y, _, k: -k * y, start, jnp.array([0.0, 1.0]), k)[1]

    return jax.vmap(decay)(x)


@program
def by_platform(k, x):
    chosen = lax.platform_dependent(k, cpu=jnp.sqrt, default=never)
    return chosen * jnp.diagonal(jnp.outer(x, k + x))


@program
def callback_without_a_rule_for_vmap(k, x):
    @jax.custom_jvp
    def sine_integral(a):
        return jax.pure_callback(lambda a: special.sici(a)[0], like(a), a)

    sine_integral.defjvps(lambda tangent, _, a: tangent * jnp.sin(a) / a)
    return sine_integral(k * x)


@program
def callbacks_both_ways(k, x):
    @jax.custom_vjp
    def root(a):
        return jax.pure_callback(np.sqrt, like(a), a)

    def backward(a, cotangent):
        return (jax.pure_callback(lambda a, c: c / (2 * np.sqrt(a)), like(a), a, cotangent),)

    root.defvjp(lambda a: (root(a), a), backward)
    return root(k * x)


@program
def effects(k, x):
    jax.debug.callback(lambda _: None, k)
    return k * io_callback(np.sqrt, like(x), x, ordered=True)


@program
def rule_that_closes_over_computed_data(k, x):
    weights = jnp.exp(-x)
    scaled = jax.custom_jvp(lambda a: a**2 * weights)
    scaled.defjvps(lambda tangent, _, a: 2 * a * weights * tangent)
    return scaled(k)


@program
def implicit_root(k, x):
    def one(target):
        return lax.custom_root(
            lambda root: root**2 - target,
            1.0,
            lambda *_: newton_root(target),
            lambda line, y: y / line(1.0),
        )

    return jax.vmap(one)(k * x)


@program
def implicit_solve(k, x):
    return jax.scipy.sparse.linalg.cg(lambda v: k * v + x * (x @ v), jnp.sin(x), tol=1e-13)[0]


@program
def checkpointed_loop(k, x):
    return jax.checkpoint(newton_root)(k) * x


@program
def sorting_and_scans(k, x):
    running = lax.associative_scan(jnp.logaddexp, jnp.sort(jnp.sin(k * x)))
    return running + lax.top_k(k * x, 2)[0][1] + jnp.median(k * x) + lax.cummax(k * x)


@program
def complex_numbers(k, x):
    spectrum = jnp.fft.rfft(x) / (1 + 1j * k * np.arange(4))
    return jnp.fft.irfft(spectrum) + jnp.abs(jnp.exp(1j * x) + k) + jax.nn.sigmoid(k * 1j).real


@program
def random_keys(k, x):
    def step(key, row):
        key, own = jax.random.split(key)
        return key, k * row + 0.1 * jax.random.normal(own)

    return lax.scan(step, jax.random.key(1), x)[1]


@program
def sparse_matrix(k, x):
    return sparse.BCOO.fromdense(np.eye(6) + np.eye(6, k=1), nse=11) @ (k * x)


@program
def integer_tangents(k, x):
    slope, none = jax.grad(lambda a, i: jnp.sin(a * x)[i], (0, 1), allow_int=True)(k, 2)
    assert none.dtype == jax.dtypes.float0
    return slope + k * x


cube_p = Primitive("cube")  # It has a first derivative, and no rule for vmap.
cube_p.def_impl(lambda a: a**3)
cube_p.def_abstract_eval(lambda a: a)
mlir.register_lowering(cube_p, mlir.lower_fun(lambda a: a**3, multiple_results=False))
ad.defjvp(cube_p, lambda tangent, a: 3 * a**2 * tangent)


@program
def unknown_primitive(k, x):
    return cube_p.bind(k * x / 2)


@program
def mutable_references(k, x):
    levels = jax.new_ref(jnp.asarray(x))
    levels[0] = k

    def step(i, _):
        levels[i] += levels[i - 1] * k / 4

    lax.fori_loop(1, 6, step, None)
    return jax.ref.freeze(levels)


@program
def decompositions(k, x):
    matrix = jnp.outer(x, x) / 9 + jnp.diag(k * x)
    singular = jnp.linalg.svd(matrix, compute_uv=False)
    turned = jax.scipy.linalg.expm(-matrix) @ jnp.linalg.solve(matrix, x)
    return jnp.linalg.eigvalsh(matrix) + singular + turned + jnp.linalg.slogdet(matrix)[1]
