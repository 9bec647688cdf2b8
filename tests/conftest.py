import importlib.util
import logging
import sys
from pathlib import Path

import jax
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared_module(relative):
    """A module from the folder of reference problems beside the checkout; skips without it."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs {path}", allow_module_level=True)
    name = f"shared_{path.stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


@pytest.fixture(autouse=True)
def passes_decline_only_on_purpose(request, caplog):
    """A pass that crashes leaves the model as written, which would hide its bugs from the tests."""
    logger = "bayesjax.compiler.passes"
    with caplog.at_level(logging.DEBUG, logger):
        yield
    if not request.node.get_closest_marker("passes_may_fail"):
        assert not [r.exc_info for r in caplog.get_records("call") if r.name == logger]


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles anything."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def drawn():
    """Every figure that a test leaves must render."""
    from matplotlib import pyplot

    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")
