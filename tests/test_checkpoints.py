"""A run resumes from its checkpoint to the draws of an unbroken one."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bayesjax as bj
from bayesjax.mcmc import chains
from bayesjax.mcmc.warmup import Stage, Warmup
from bayesjax.runtime.devices import Placement
from tests.problems import (
    EFFECTS,
    ERRORS,
    X,
    Y,
    assert_moments,
    exact_line,
    exact_schools,
    line,
    schools,
)

FOLDER = Path(__file__).parent
SCRIPT = """if True:
    import sys, numpy as np, bayesjax as bj
    from bayesjax.mcmc import chains
    from bayesjax.storage.checkpoint import Checkpoint
    from tests.problems import EFFECTS, ERRORS, schools
    chains._CHUNK_SECONDS = 1e-3
    bj.enable_cache(sys.argv[2])
    write = Checkpoint.write
    Checkpoint.write = lambda *arguments: print(flush=True) or write(*arguments)
    bj.nuts(bj.model(schools)(EFFECTS, ERRORS), seed=0, checkpoint=sys.argv[1])
"""


def stored(path):
    with sqlite3.connect(path) as file:
        return file.execute("SELECT count(*) FROM records").fetchone()[0]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_run_killed_at_random_moments_resumes_to_the_same_draws(tmp_path):
    path, rng, counts = tmp_path / "run", np.random.default_rng(0), []
    command = [sys.executable, "-c", SCRIPT, path, tmp_path / "cache"]
    for writes in (3, 14, 16):  # in warm-up, and while sampling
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


def cut(path, kept, table="records"):
    """A copy of the file as a crash would have left it."""
    copy = shutil.copy(path, f"{path}-{kept}")
    with sqlite3.connect(copy) as file:
        file.execute(f"DELETE FROM {table} WHERE rowid > ?", [kept])
    return copy


@bj.model
def heavy_tailed():
    bj.sample("x", bj.dist.StudentT(3, 0, 1))
    bj.sample("angle", bj.dist.VonMises(3.0, 2.0))


@pytest.mark.filterwarnings("ignore:.*cut short")  # by `max_depth`, to make the run thin itself
@pytest.mark.parametrize("options", [{"max_depth": 1, "draws": 401}, {"target_ess": 3000}])
def test_a_run_resumes_from_any_record_without_its_search(tmp_path, monkeypatch, options):
    whole = bj.nuts(heavy_tailed(), seed=0, checkpoint=tmp_path / "run", **options)
    assert whole.diagnostics.thinning > 1 or whole.draws["x"].shape[1] > 1000
    monkeypatch.delattr("bayesjax.inference.coordinates.in_own_coordinates")
    for kept in range(2, stored(tmp_path / "run") + 1):
        fit = bj.nuts(heavy_tailed(), checkpoint=cut(tmp_path / "run", kept), **options)
        np.testing.assert_array_equal(fit.positions, whole.positions)
        assert fit.findings == whole.findings


@pytest.mark.filterwarnings("ignore:Sampling was interrupted")  # by the test itself
def test_a_run_that_is_interrupted_after_tuning_its_step_again_goes_on(monkeypatch):
    """The fit holds the earlier draws, and its angle has been centred anew since."""
    run, tuned = chains.Chains.chunks, []

    def again(warmup, stats):
        tuned.append(True)
        return replace(warmup, stage=Stage.SAFER_STEP)

    def interrupted(self, length, tuning, gain=0.0, step_sizes=None):
        if tuned and not gain:
            raise KeyboardInterrupt
        return run(self, length, tuning, gain, step_sizes)

    posterior = bj.model(lambda: bj.sample("angle", bj.dist.VonMises(3.0, 4.0)))()
    with monkeypatch.context() as patch:
        patch.setattr(Warmup, "after_draws", again)
        patch.setattr(chains.Chains, "chunks", interrupted)
        fit = bj.nuts(posterior, seed=0)
    assert fit.diagnostics.interrupted
    np.testing.assert_array_equal(bj.nuts(fit, draws=10).positions[:, :-10], fit.positions)


def test_a_run_resumes_on_another_machine_and_kernel(tmp_path, monkeypatch):
    posterior, path = bj.model(schools)(EFFECTS, ERRORS), tmp_path / "run"
    first = bj.nuts(posterior, chains=5, seed=0, checkpoint=path)
    monkeypatch.setattr("platform.node", lambda: "elsewhere")
    monkeypatch.setattr("bayesjax.core.policy.dense_metric", lambda density: False)
    monkeypatch.setattr("bayesjax.core.policy.by_differences", lambda density: False)
    monkeypatch.setattr(
        chains, "_Threads", lambda density, unit: chains._Lockstep(density, 5, unit, Placement())
    )
    rounded = bj.model(schools)(EFFECTS * (1 + 1e-15), ERRORS)
    fit = bj.nuts(rounded, checkpoint=cut(path, stored(path) - 2))
    np.testing.assert_allclose(fit.draws["tau"][:, :500], first.draws["tau"][:, :500])
    assert_moments(fit.draws["tau"], *exact_schools()["tau"])


# Only some damage is cut off with this warning, and the test reads that from `findings`.
@pytest.mark.filterwarnings("ignore:The checkpoint .* is damaged")
def test_damage_anywhere_is_refused_or_cut_off(tmp_path):
    path, rng = tmp_path / "run", np.random.default_rng(0)
    whole, outcomes = bj.nuts(line(X, Y), seed=0, checkpoint=path), set()
    sound = path.read_bytes()
    for start in [0, 4090, *rng.integers(len(sound), size=12)]:
        path.write_bytes(damaged := sound[:start] + bytes(300) + sound[start + 300 :])
        try:
            fit = bj.nuts(line(X, Y), checkpoint=path)
        except bj.Error as error:
            assert "damaged" in str(error) and path.read_bytes() == damaged
            outcomes.add("refused")
            continue
        np.testing.assert_array_equal(fit.positions, whole.positions)
        outcomes.update(finding.code for finding in fit.findings)
    assert outcomes >= {"refused", "checkpoint_damaged"}


@pytest.mark.parametrize("chunks", [2, 4, 5])
def test_a_checkpoint_of_format_1_keeps_its_draws(tmp_path, chunks):
    """Three chunks of warm-up, and two of 500 draws."""
    path = cut(shutil.copy(FOLDER / "checkpoint_1.sqlite", tmp_path), chunks, "chunks")
    with sqlite3.connect(path) as file:
        rows = [np.frombuffer(r[0]) for r in file.execute("SELECT numbers FROM chunks")][3:]
    with pytest.raises(bj.Error, match="another model or data"):
        bj.nuts(line(X, Y + 1e-3), chains=2, checkpoint=path)
    for _ in range(2):  # The second time it is format 2.
        fit, (mean, covariance) = bj.nuts(line(X, Y), chains=2, checkpoint=path), exact_line()
        for index, numbers in enumerate(rows):
            kept = fit.positions[:, 500 * index : 500 * (index + 1)]
            np.testing.assert_array_equal(kept, numbers.reshape(2, 500, -1)[..., :2])
        assert_moments(fit.draws["a"], mean[0], covariance[0, 0] ** 0.5)


def test_format_1_is_refused_untouched_where_it_omits_the_rescaling_or_is_damaged(tmp_path):
    rescaled = shutil.copy(FOLDER / "checkpoint_1_rescaled.sqlite", tmp_path)
    damaged = shutil.copy(FOLDER / "checkpoint_1.sqlite", tmp_path)
    with sqlite3.connect(damaged) as file:
        (numbers,) = file.execute("SELECT numbers FROM chunks WHERE rowid = 5").fetchone()
        numbers = numbers[:5000] + bytes(200) + numbers[5200:]
        file.execute("UPDATE chunks SET numbers = ? WHERE rowid = 5", [numbers])
    for path, posterior in [(rescaled, bj.model(schools)(EFFECTS, ERRORS)), (damaged, line(X, Y))]:
        before = Path(path).read_bytes()
        with pytest.raises(bj.Error, match="rescaled random effects"):
            bj.nuts(posterior, chains=2, checkpoint=path)
        assert Path(path).read_bytes() == before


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
        file.execute("PRAGMA user_version = 3")
    with pytest.raises(bj.Error, match="newer release"):
        bj.nuts(line(X, Y), checkpoint=path)
    path.write_text("a user's notes " * 20)
    for other in (path, tmp_path / "no folder" / "run"):
        with pytest.raises(bj.Error, match="cannot be used"):
            bj.nuts(line(X, Y), checkpoint=other)
    assert path.read_text().startswith("a user's notes")
