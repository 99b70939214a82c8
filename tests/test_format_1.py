"""Run and sweep directories written by release 0.1.0 still open.

`fixtures/format_1/expected.json` holds that release's predictions, and its summary after resuming each run to step 12.
"""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import moreau_compile as mc

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "format_1")


@pytest.mark.parametrize("name", ["table", "images", "muon"])
def test_predictions_match_release(name, directory, without_x64):
    actual = mc.load_run(directory / name).predict(directory / EXPECTED[name]["data"])
    assert list(actual) == list(EXPECTED[name]["predictions"])
    for column, expected in EXPECTED[name]["predictions"].items():
        if isinstance(expected[0], float):
            np.testing.assert_allclose(actual[column], expected, rtol=1e-5)
        else:
            assert np.asarray(actual[column]).tolist() == expected


@pytest.mark.parametrize("name", ["table", "images", "control"])
def test_resumed_summary_matches_release(name, directory, request):
    if name != "control":
        request.getfixturevalue("without_x64")
    run = mc.run(directory / name / "spec.yaml", {"train.steps": 12}, directory / name, resume=True, report=False)
    expected = dict(EXPECTED[name]["resumed_summary"])
    assert run.summary["status"] == expected.pop("status")
    assert {key: run.summary[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_muon_run_resumes_with_its_momentum(directory, without_x64):
    """The release gave Muon other weights, so the state is migrated and the later losses differ from that release's."""
    saved = mc.load_run(directory / "muon")
    with np.load(directory / "muon" / "checkpoint.npz") as archive:
        momentum = {name.partition(".mu.")[2]: archive[name] for name in archive if ".mu." in name}
    # At a rate of 0 and with these decay rates, one more step changes neither the weights nor the momentum.
    frozen = {"train.steps": 7, "optimizer.learning_rate": 0, "optimizer.beta": 0.999999, "optimizer.adam_b1": 0.999999}
    mc.run(directory / "muon" / "spec.yaml", frozen, directory / "muon", resume=True, report=False)
    with np.load(directory / "muon" / "checkpoint.npz") as archive:
        assert "state.optimizer.0.inner_states.muon.inner_state.0.mu.filters.kernel" in archive
        migrated = {name.partition(".mu.")[2]: archive[name] for name in archive if ".mu." in name}
    assert migrated.keys() == momentum.keys()
    for name, expected in momentum.items():
        np.testing.assert_allclose(migrated[name], expected, atol=1e-5)
    spec = FIXTURES / "muon" / "spec.yaml"
    resumed = mc.run(spec, {"train.steps": 12}, directory / "muon", resume=True, report=False)
    assert resumed.summary["train_loss"] < saved.summary["train_loss"]


def test_resumed_sweep_reuses_finished_runs(directory, without_x64):
    def read_summaries():
        return {path: path.read_bytes() for path in directory.glob("sweep/cells/*/summary.json")}

    before = read_summaries()
    mc.sweep(directory / "sweep.yaml", {"optimizer.learning_rate": [0.01, 0.05]}, out=directory / "sweep", resume=True)
    assert len(before) == 2
    assert read_summaries() == before


def test_run_resumes_from_a_spec_that_a_new_run_would_refuse(directory, without_x64):
    """The table has frequent spellings and a word among its numbers, and the loss reads a sigmoid."""
    spec = directory / "lenient.yaml"
    with pytest.raises(mc.SpecError, match="may be one category or two"):
        mc.run(spec, out=directory / "new", resume=True)
    run = mc.run(spec, {"train.steps": 4}, directory / "lenient", resume=True, report=False)
    assert run.summary["train_loss"] == pytest.approx(EXPECTED["lenient"]["resumed_loss"], rel=1e-4)


class Projection(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(x @ self.variable("constants", "matrix", lambda: jnp.eye(2)).value)


def test_trained_linen_constants_predict_and_resume_as_in_release(directory, without_x64):
    graph, x = mc.Graph(), np.array([[0.1, 0.2], [-0.3, 0.5]])
    graph.add(mc.ops.Function(Projection()), graph.input("x", 2), name="module")
    graph.objective(mc.ops.SquaredError(), target=graph.input("y", 1))
    predictions = mc.load_run(directory / "linen", graph).predict(x)["prediction"]
    np.testing.assert_allclose(predictions, EXPECTED["linen"]["predictions"], rtol=1e-5)
    run = mc.run(graph, {"train.steps": 4}, directory / "linen", True, {"x": x, "y": x[:, :1]}, report=False)
    assert run.summary["train_loss"] == pytest.approx(EXPECTED["linen"]["resumed_loss"], rel=1e-4)
