import ast
import subprocess
import sys
from pathlib import Path

import bayesjax

# A module imports only from its own layer and from those before it.
LAYERS = [
    "runtime", "core", "linalg", "graph", "families", "frontend", "compiler", "optimize", "mcmc",
    "approximate", "conjugacy", "storage", "posterior", "prediction", "results", "inference", "api",
    "__init__", "demo",
]  # fmt: skip
ALGORITHMS = {"optimize", "mcmc", "approximate"}
OF_NAMED_TUPLES = {"_replace", "_fields"}  # which are public
ROOT = Path(bayesjax.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def imports():
    for path, tree in TREES.items():
        layer = path.parts[0].removesuffix(".py")
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """Those that a module defines, and those that it reads of objects other than `self`."""
    defined, read = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                read.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            read.update(alias.name for alias in node.names)
        elif isinstance(node, ast.keyword) and node.arg:
            read.add(node.arg)
    return set(filter(is_private, defined)), set(filter(is_private, read))


def test_imports_run_one_way_and_algorithms_see_no_model():
    inner = [(a, name.split(".")[1]) for a, name in imports() if name.startswith("bayesjax.")]
    assert len(inner) > 100
    for layer, used in inner:
        assert layer == "demo" or LAYERS.index(used) <= LAYERS.index(layer), (layer, used)
        assert not (layer in ALGORITHMS and used in ("graph", "frontend", "compiler"))


def test_only_the_graph_layer_touches_jaxprs():
    assert {layer for layer, name in imports() if name.startswith("jax.extend")} == {"graph"}
    assert not [name for _, name in imports() if name.startswith("jax._src")]


def test_no_module_reads_a_private_member_of_another():
    assert private_names(ast.parse("def f(fit): return fit._source")) == (set(), {"_source"})
    names = {path: private_names(tree) for path, tree in TREES.items()}
    ours = set().union(*(defined for defined, _ in names.values())) - OF_NAMED_TUPLES
    foreign = {str(path): (read & ours) - defined for path, (defined, read) in names.items()}
    assert not {path: found for path, found in foreign.items() if found}


def test_methods_never_ask_which_target_they_hold():
    calls = [
        ast.unparse(node)
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
    ]
    assert calls and not [call for call in calls if "Target" in call]


def test_importing_the_package_leaves_out_the_slow_libraries():
    code = "import sys, bayesjax; assert not {'pandas', 'xarray', 'matplotlib'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
