import ast
from pathlib import Path

import bayesjax

# A module imports only from its own layer and from those before it.
LAYERS = [
    "compat", "errors", "options", "density", "devices", "execution", "core", "linalg", "graph",
    "families", "frontend", "compiler", "optimize", "mcmc", "approximate", "conjugacy", "storage",
    "posterior", "prediction", "results", "inference", "api", "__init__", "demo",
]  # fmt: skip
ALGORITHMS = {"optimize", "mcmc", "approximate"}
ROOT = Path(bayesjax.__file__).parent


def imports():
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)


def test_imports_run_one_way_and_algorithms_see_no_model():
    inner = [(a, name.split(".")[1]) for a, name in imports() if name.startswith("bayesjax.")]
    assert len(inner) > 100
    for layer, used in inner:
        assert layer == "demo" or LAYERS.index(used) <= LAYERS.index(layer), (layer, used)
        assert not (layer in ALGORITHMS and used in ("graph", "frontend", "compiler"))


def test_only_the_graph_layer_touches_jaxprs():
    assert {layer for layer, name in imports() if name.startswith("jax.extend")} == {"graph"}
    assert not [name for _, name in imports() if name.startswith("jax._src")]
