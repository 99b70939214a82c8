"""What a run folder holds, and that nothing in one is lost."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load, load_file

import moreau_compile as mc
from moreau_compile.runs import folder as files
from moreau_compile.runs import sweep_results
from moreau_compile.runs.files import as_json
from moreau_compile.runs.given import graph_of
from moreau_compile.runs.weights import serialize_weights
from moreau_compile.training.devices import Devices

X = np.random.default_rng(0).normal(size=(30, 2))
DATA = {"x": X, "y": (X[:, 0] > 0).astype(int)}
SPEC = """
name: ../my model
nodes: [{name: hidden, op: dense, features: 3}, {name: logits, op: dense, features: 2}]
objective: {op: cross_entropy, target: y}
data: {source: npz, path: data.npz, test: 0.2, standardize: true}
train: {epochs: 1, batch_size: 8}
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    place = tmp_path_factory.mktemp("first")
    np.savez(place / "data.npz", **DATA)
    (place / "spec.yaml").write_text(SPEC)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(place)
        return place, mc.run("spec.yaml", overrides={"train.epochs": 2}, report=False)


def test_the_folder_holds_the_run(first):
    place, run = first
    assert str(run.folder) == "runs/my-model-1"
    saved = mc.load_run(place / run.folder)
    assert saved.summary == run.summary and saved.metrics == run.metrics
    assert (run.summary["format"], run.summary["status"], run.summary["steps"]) == (1, "completed", 6)
    assert min(run.summary[key] for key in ("train_loss", "test_loss", "compile_seconds", "train_seconds")) > 0
    assert 0 <= run.summary["test_accuracy"] <= 1
    tensors = load_file(saved.folder / "weights.safetensors")
    assert sorted(tensors) == ["hidden.bias", "hidden.kernel", "logits.bias", "logits.kernel"]
    np.testing.assert_array_equal(tensors["hidden.kernel"], run.weights["hidden"]["kernel"])
    assert saved.graph.sections["train"].epochs == 2 and saved.graph.given["x"].shape == (2,)


def test_arrays_from_python_are_prepared_as_the_spec_says(first):
    graph = graph_of(first[0] / "spec.yaml", {"data.validation": 0.1}, DATA)
    source = graph.sections["data"]
    assert (source.label, source.test, source.validation, source.standardize) == ("arrays", 0.2, 0.1, True)


def test_nothing_is_overwritten(first, tmp_path):
    place, run = first
    (tmp_path / "summary.json").write_text("mine")
    before = {path: path.read_bytes() for folder in (tmp_path, place / run.folder) for path in folder.iterdir()}
    for out, resume, message in [
        (tmp_path, False, "not a run's"),
        (tmp_path, True, "not a run's"),
        (tmp_path / "summary.json", False, "cannot use .* as a folder"),
        (place / run.folder, False, "already holds a run"),
    ]:
        with pytest.raises(mc.SpecError, match=message):
            mc.run(place / "spec.yaml", out=out, resume=resume, report=False)
    assert before == {path: path.read_bytes() for folder in (tmp_path, place / run.folder) for path in folder.iterdir()}


def test_two_runs_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(files.fresh_folder, ["model"] * 24))
    assert len(set(folders)) == 24 and files.latest_folder("model").name == "model-24"
    with (
        files.claimed(folders[0], False),
        pytest.raises(mc.SpecError, match="another run"),
        files.claimed(folders[0], True),
    ):
        pass


def test_weights_are_saved_whatever_their_strides():
    kernel = np.arange(6.0).reshape(2, 3).T
    saved = load(serialize_weights({"node": {"kernel": kernel, "scalar": np.float32(2)}}, {})["weights.safetensors"])
    assert (saved["node.kernel"] == kernel).all() and saved["node.scalar"].shape == ()


def test_json_is_strict():
    assert json.loads(as_json({"a": [float("nan"), -float("inf"), 1.5]})) == {"a": [None, None, 1.5]}


def test_a_run_can_start_from_some_saved_weights(first, tmp_path):
    place, run = first
    changes = {"train.start_from": place / run.folder, "nodes.logits.name": "head", "optimizer.learning_rate": 0}
    again = mc.run(place / "spec.yaml", changes | {"train.seed": 1}, tmp_path / "again", report=False)
    np.testing.assert_array_equal(again.weights["hidden"]["kernel"], run.weights["hidden"]["kernel"])


@pytest.mark.parametrize(("dtype", "streams"), [("float32", False), ("float64", True)])
def test_enable_x64_context_applies_to_run_sweep_and_predict(tmp_path, monkeypatch, without_x64, dtype, streams):
    monkeypatch.setattr(Devices, "can_hold", lambda *_: not streams)
    monkeypatch.setattr(sweep_results, "_save_pictures", lambda *_: None)
    spec = f"""
        dtype: {dtype}
        inputs: {{x: {{shape: [2]}}, y: {{}}}}
        nodes: [{{name: fit, op: expr, expr: sum(x * w), from: x, weights: {{w: {{shape: [2], init: 0}}}}}}]
        objective: {{op: squared_error, target: y}}
        optimizer: {{learning_rate: 0.5}}
        train: {{steps: 400, batch_size: 10}}"""
    data = {"x": X, "y": X @ [3, -1]}
    with jax.enable_x64(True):
        directory = mc.sweep(mc.loads(spec), out=tmp_path, data=data).best
        predictions = mc.load_run(directory).predict({"x": X})["prediction"]
    np.testing.assert_allclose(predictions, data["y"], atol=100 * np.finfo(dtype).eps)


def test_a_graph_that_holds_code_trains_and_resumes_without_a_spec(tmp_path):
    graph = mc.Graph()
    graph.input("x", shape=2), graph.input("y")
    graph.add(mc.ops.Function(lambda weights, x: weights["w"] @ x, {"w": jnp.zeros(2)}), name="own")
    graph.objective(mc.ops.SquaredError(), target="y")
    data, changes = {"x": X, "y": X @ [3, -1]}, {"optimizer.learning_rate": 0.5, "train.steps": 3}
    mc.run(graph, changes, tmp_path, data=data, report=False)
    mc.run(graph, changes | {"train.steps": 100}, tmp_path, resume=True, data=data, report=False)
    assert not graph.sections and not (tmp_path / "spec.yaml").exists()
    np.testing.assert_allclose(mc.load_run(tmp_path, graph).weights["own"]["w"], [3, -1], rtol=1e-5)
    with pytest.raises(mc.SpecError, match="pass that graph"):
        mc.load_run(tmp_path)
