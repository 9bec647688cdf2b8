"""A run resumes from its checkpoint to the draws of an unbroken one."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import bayesjax as bj
from bayesjax.mcmc import chains
from tests.problems import EFFECTS, ERRORS, X, Y, assert_moments, exact_schools, line, schools

SCRIPT = """if True:
    import sys, numpy as np, bayesjax as bj
    from bayesjax.mcmc import chains, journal
    from tests.problems import EFFECTS, ERRORS, schools
    chains._CHUNK_SECONDS = 1e-3
    bj.enable_cache(sys.argv[2])
    record = journal.Journal.record
    journal.Journal.record = lambda *arguments: print(flush=True) or record(*arguments)
    bj.nuts(bj.model(schools)(EFFECTS, ERRORS), seed=0, checkpoint=sys.argv[1])
"""


def stored(path):
    with sqlite3.connect(path) as file:
        return file.execute("SELECT count(*) FROM chunks").fetchone()[0]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_run_killed_at_random_moments_resumes_to_the_same_draws(tmp_path):
    path, rng, counts = tmp_path / "run", np.random.default_rng(0), []
    command = [sys.executable, "-c", SCRIPT, path, tmp_path / "cache"]
    for writes in (2, 8, 12):  # in warm-up, and while sampling
        root = os.path.dirname(os.path.dirname(__file__))
        with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as run:
            for _ in range(writes):  # Each line announces a write, which the kill may then cut.
                run.stdout.readline()
            time.sleep(rng.uniform(0, 1e-3))
            run.kill()
        assert run.returncode == -signal.SIGKILL
        counts.append(stored(path))
    posterior = bj.model(schools)(EFFECTS, ERRORS)
    resumed, unbroken = bj.nuts(posterior, checkpoint=path), bj.nuts(posterior, seed=0)
    assert 0 < counts[0] < counts[1] < counts[2] < stored(path) and resumed.seed == 0
    for name, draws in unbroken.draws.items():
        np.testing.assert_array_equal(resumed.draws[name], draws)


def test_a_finished_run_is_read_back_without_sampling(tmp_path, monkeypatch):
    first = bj.nuts(line(X, Y), checkpoint=tmp_path / "run", seed=0)
    monkeypatch.delattr(chains.Chains, "_advance")
    again = bj.nuts(line(X, Y), checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(again.draws["a"], first.draws["a"])


def test_a_checkpoint_of_the_previous_release_resumes(tmp_path):
    """The file holds the warm-up of a run with rescaled effects."""
    path = shutil.copy(Path(__file__).with_name("checkpoint_1.sqlite"), tmp_path)
    with pytest.raises(bj.Error, match="another model or data"):
        bj.nuts(bj.model(schools)(EFFECTS + 1e-3, ERRORS), chains=2, checkpoint=path)
    before = stored(path)
    fit = bj.nuts(bj.model(schools)(EFFECTS, ERRORS), chains=2, checkpoint=path)
    assert stored(path) > before and fit.seed == 0
    assert_moments(fit.draws["tau"], *exact_schools()["tau"])


def test_stored_states_of_another_density_are_refused(tmp_path):
    bj.nuts(line(X, Y), checkpoint=tmp_path / "run", seed=0)
    with sqlite3.connect(tmp_path / "run") as file:
        (numbers,) = file.execute("SELECT numbers FROM chunks WHERE rowid = 1").fetchone()
        moved = (np.frombuffer(numbers) * 1.01).tobytes()
        file.execute("UPDATE chunks SET numbers = ? WHERE rowid = 1", [moved])
    with pytest.raises(bj.Error, match="another course"):
        bj.nuts(line(X, Y), checkpoint=tmp_path / "run")


def test_another_run_or_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "run"
    bj.nuts(line(X, Y), checkpoint=path, seed=0)
    before = path.read_bytes()
    for posterior, options, message in [
        (line(X, np.r_[Y[:-1], Y[-1] + 1e-12]), {}, "model or data"),
        (bj.model(schools)(EFFECTS, ERRORS), {}, "model or data"),
        (line(X, Y), {"draws": 2000}, "`draws`"),
        (line(X, Y), {"seed": 1}, "`seed`"),
    ]:
        with pytest.raises(bj.Error, match=f"another {message}"):
            bj.nuts(posterior, checkpoint=path, **options)
    assert path.read_bytes() == before
    with sqlite3.connect(path) as file:
        file.execute("PRAGMA user_version = 2")
    with pytest.raises(bj.Error, match="newer release"):
        bj.nuts(line(X, Y), checkpoint=path)
    path.write_text("a user's notes " * 20)
    for other in (path, tmp_path / "no folder" / "run"):
        with pytest.raises(bj.Error, match="cannot be used"):
            bj.nuts(line(X, Y), checkpoint=other)
    assert path.read_text().startswith("a user's notes")
