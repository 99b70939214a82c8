"""The loop, its metrics and its failures, against loops and formulas written here."""

import json
import threading
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from sklearn import metrics

import moreau_compile as mc
from moreau_compile.data import Split
from moreau_compile.runs.checkpoint import load_checkpoint
from moreau_compile.runs.given import graph_of
from moreau_compile.runs.recorder import Display
from moreau_compile.runs.run import run_with
from moreau_compile.training import evaluation, feeder
from moreau_compile.training.batches import PADDING, Batches
from moreau_compile.training.devices import Devices
from moreau_compile.training.loop import Training
from moreau_compile.training.trainer import Trainer, dataset_of
from moreau_compile.training.unconverged import find_unconverged_solves

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(101, 3))
Y = X @ [[1.0], [-2.0], [0.5]] + RANDOM.normal(size=(101, 1))
DATA = {"x": X, "y": Y, "x_validation": X[:20], "y_validation": 0.5 * Y[:20]}
LINEAR = """
dtype: float64
inputs: {x: {shape: [3]}, y: {shape: [1]}}
nodes: [{name: fit, op: dense, features: 1, init: zeros}]
objective: {op: squared_error, target: y}
optimizer: {learning_rate: 0.1}
train: {steps: 9, batch_size: 50}
"""


def graph(overrides=None, text=LINEAR, data=DATA):
    return graph_of(mc.loads(text), overrides or {}, data)


@pytest.fixture(scope="module")
def trainer():
    return Trainer(graph(), dataset_of(graph()))


def train(trainer, folder, overrides=None, resume=False):
    return run_with(trainer, graph(overrides), folder, resume, Display())


def descent(rate, steps, seed=0):
    """Minibatch gradient descent in NumPy: the weights before each step and after the last, and each loss."""
    design, weights, losses = np.c_[X, np.ones(101)], [np.zeros((4, 1))], []
    for rows in Batches(101, 50).order(seed, 0, steps):
        rows = rows[rows != PADDING]
        error = design[rows] @ weights[-1] - Y[rows]
        losses.append(np.mean(error**2) / 2)
        weights.append(weights[-1] - rate * design[rows].T @ error / len(rows))
    return weights, losses


def flat(weights):
    return np.r_[weights["fit"]["kernel"], weights["fit"]["bias"][None]]


@pytest.mark.parametrize(("rows", "size", "devices"), [(101, 50, 1), (12, 4, 1), (7, 7, 2), (20_000, 6_001, 4)])
def test_every_epoch_has_every_row_once_however_it_is_asked_for(rows, size, devices):
    batches = Batches(rows, size, devices)
    steps = batches.per_epoch * (2 + 20_000 // rows)
    order = batches.order(3, 0, steps)
    for epoch in order.reshape(-1, batches.per_epoch * batches.width)[[0, 1, -1]]:
        assert sorted(epoch[epoch != PADDING]) == list(range(rows))
    assert ((order != PADDING).sum(1) == batches.sizes(0, steps)).all()
    assert (order[1:] == batches.order(3, 1, steps + 5)[:-5]).all()
    assert batches.is_full or (order != batches.order(4, 0, steps)).any()


def test_a_short_batch_counts_for_its_rows_alone(trainer, tmp_path):
    run = train(trainer, tmp_path, {"train.log_every": 3, "train.evaluate_every": 3})
    weights, losses = descent(0.1, 9)
    np.testing.assert_allclose(flat(run.weights), weights[-1], rtol=1e-12)
    assert run.summary["train_loss"] == pytest.approx(np.mean((np.c_[X, np.ones(101)] @ weights[-1] - Y) ** 2) / 2)
    assert [(record["step"], record["epoch"]) for record in run.metrics] == [(3, 1), (6, 2), (9, 3)]
    np.testing.assert_allclose([r["loss"] for r in run.metrics], np.reshape(losses, (3, 3)) @ [50, 50, 1] / 101)
    assert np.all(np.diff([0] + [record["seconds"] for record in run.metrics]) > 0)


def test_other_numbers_and_seeds_need_no_compile(trainer, tmp_path):
    train(trainer, tmp_path / "first")
    changes = {"optimizer.learning_rate": 0.01, "alpha": 2, "train.seed": 5, "train.steps": 3000}
    assert trainer.fits(graph(changes))
    run = train(trainer, tmp_path / "second", changes)
    assert run.summary["compile_seconds"] == 0
    np.testing.assert_allclose(flat(run.weights), descent(0.02, 3000, seed=5)[0][-1], rtol=1e-10)


@pytest.mark.parametrize(
    "change",
    [
        {"nodes.fit.bias": False}, {"rules.weights": "ibp"}, {"optimizer.momentum": 0.9}, {"train.batch_size": 10},
        {"alpha": "auto"}, {"data.standardize": True}, {"objective.coefficient": 2}, {"nodes.fit.rate": 2},
    ],
)  # fmt: skip
def test_other_structure_does_not_fit(trainer, change):
    assert not trainer.fits(graph(change))


def test_mapped_files_are_streamed_by_another_thread_and_give_the_same_weights(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X), np.save(tmp_path / "y.npy", Y)
    readers, take = [], Split.take
    monkeypatch.setattr(Split, "take", lambda *given: readers.append(threading.current_thread()) or take(*given))
    monkeypatch.setattr(Split, "arrays", lambda _: pytest.fail("the data was loaded whole"))
    monkeypatch.setattr("moreau_compile.data.split.MAX_MEMORY_FRACTION", 0)
    monkeypatch.setattr(feeder, "STREAMED_BYTES", 4 * 50 * 32)
    model = mc.loads(LINEAR, {"data": {"source": "npy", "path": tmp_path}})
    streaming = Trainer(model, dataset_of(model))
    assert streaming.feeder.length == 4 and isinstance(streaming.dataset.train.get_stored("x"), np.memmap)
    run = run_with(streaming, model, tmp_path / "run", False, Display())
    np.testing.assert_allclose(flat(run.weights), descent(0.1, 9)[0][-1], rtol=1e-12)
    # Only the sample that gives the first loss is read by the loop's own thread.
    assert readers.count(threading.current_thread()) == 1 < len(readers)


@pytest.mark.parametrize(
    ("memory", "holds"), [(None, True), ({"bytes_limit": 13_000}, True), ({"bytes_limit": 12_000}, False)]
)
def test_data_stays_on_an_accelerator_only_if_it_takes_a_quarter_of_its_memory(trainer, memory, holds):
    devices = Devices(1)
    devices.mesh = SimpleNamespace(local_devices=[SimpleNamespace(memory_stats=lambda: memory)])
    assert devices.can_hold(trainer.dataset.train) == holds


def test_early_stopping_ends_with_the_best_weights(trainer, tmp_path):
    run = train(trainer, tmp_path, {"train.steps": 300, "train.patience": 2, "optimizer.learning_rate": 0.03})
    history = descent(0.03, 300)[0][3::3]
    losses = [np.mean((np.c_[X[:20], np.ones(20)] @ weights - 0.5 * Y[:20]) ** 2) / 2 for weights in history]
    last = next(epoch for epoch in range(100) if epoch - np.argmin(losses[: epoch + 1]) == 2)
    assert run.summary["status"] == "early_stopped"
    assert (run.summary["steps"], run.summary["best_step"]) == (3 * last + 3, 3 * last - 3)
    assert run.summary["validation_loss"] == pytest.approx(losses[last - 2])
    np.testing.assert_allclose(flat(mc.load_run(tmp_path).weights), history[last - 2], rtol=1e-12)


def test_divergence_names_its_step_and_keeps_a_checkpoint_that_is_of_use(trainer, tmp_path):
    length = {"train.steps": 400, "train.checkpoint_every": 1}
    summary = train(trainer, tmp_path, length | {"optimizer.learning_rate": 3}).summary
    weights, losses = descent(3, 30)
    step = 1 + np.argmax(np.array(losses) > 1e6 * np.mean(Y**2) / 2)
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert (summary["status"], summary["failed_step"]) == ("diverged", step)
    assert f"step {step}:" in summary["error"] and "lower optimizer.learning_rate" in summary["error"]
    like = Training(trainer, graph()).first_position().state
    np.testing.assert_allclose(
        flat(load_checkpoint(tmp_path / "checkpoint.npz", like).position.state.weights), weights[step - 2]
    )
    assert train(trainer, tmp_path, {"train.steps": 400}, resume=True).summary["train_loss"] < 1


def test_the_steps_before_a_failure_have_a_record_each(trainer, tmp_path):
    changes = {"train.steps": 400, "train.log_every": 100, "optimizer.learning_rate": 3}
    losses = [record["loss"] for record in train(trainer, tmp_path, changes).metrics]
    assert len(losses) > 2 and losses == pytest.approx(descent(3, len(losses))[1])


def test_a_last_update_that_diverges_is_caught(trainer, tmp_path):
    summary = train(trainer, tmp_path, {"train.steps": 1, "optimizer.learning_rate": 1e200}).summary
    assert (summary["status"], summary["failed_step"]) == ("diverged", 1)
    assert not (tmp_path / "weights.safetensors").exists()


SCALAR = """
dtype: float64
nodes:
  - {name: w, op: expr, expr: a, weights: {a: {shape: [1], init: 4.5}}}
  - {name: f, op: expr, expr: "%s"}
objective: {op: expr, expr: x}
"""


@pytest.mark.parametrize(
    ("expression", "overrides", "status", "message"),
    [
        # a falls by 1 a step, so the sixth is the first to see a negative one.
        ("x + 1e-30 * log(x)", {}, "diverged", "at step 6: node 'f' is the first whose value is not finite"),
        ("x + 1e-30 * sqrt(x - 1.5)", {}, "diverged", "at step 4: node 'f' has a derivative that is not"),
        ("-x**4", {"nodes.f.rules.states": "mbp"}, "unbounded", "at step 1: the states subproblem of node 'f' has no"),
    ],
)
def test_a_failure_names_its_step_and_its_node(tmp_path, expression, overrides, status, message):
    with pytest.raises(mc.RunError, match=message):
        mc.run(mc.loads(SCALAR % expression), overrides, tmp_path, report=False)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == status


def test_a_full_batch_problem_stops_when_it_converges(tmp_path):
    run = mc.run(
        mc.loads(SCALAR % "(x - 2)**2 + 1"), {"alpha": "auto", "train.tol": 1e-15, "train.steps": 5000}, tmp_path
    )
    assert run.summary["status"] == "converged" and run.summary["steps"] == run.metrics[-1]["step"] < 200
    assert run.weights["w"]["a"] == pytest.approx(2, abs=1e-6) and "alpha" in run.metrics[-1]


def test_a_capped_solver_logs_its_true_residual(tmp_path):
    rule = {"rule": "mbp", "solver": "gd", "step_size": 0.1, "iterations": 2}
    run = mc.run(mc.loads(SCALAR % "x**2"), {"nodes.f.rules.states": rule, "train.steps": 1}, tmp_path, report=False)
    # The subproblem's curvature is 3, so each iteration leaves 0.7 of its gradient.
    assert run.metrics[0]["solvers"] == {"f.states": {"iterations": 2, "residual": pytest.approx(0.49)}}
    assert "unconverged_solves" not in run.summary


def test_unconverged_default_solve_is_in_summary_and_log(tmp_path, caplog):
    spec = """
        nodes: [{name: f, op: expr, expr: "tanh(10**scales * w)", weights: {w: {shape: [300], init: 0}}}]
        objective: {op: expr, expr: "0.1 * sum(x)"}
        rules: {weights: {rule: ibp, solver: gd, damping: 1e-6}}
        train: {steps: 1}
    """
    graph = mc.loads(spec, {"constants": {"scales": np.linspace(-3, 0, 300).tolist()}})
    run = mc.run(graph, out=tmp_path, report=False)
    residual = run.metrics[0]["solvers"]["f.weights"]["residual"]
    assert residual > 0.01
    saved = json.loads((tmp_path / "summary.json").read_text())
    assert saved["unconverged_solves"] == {"f.weights": {"step": 1, "residual": residual}}
    assert "'f.weights'" in caplog.text and "did not converge" in caplog.text


@pytest.mark.parametrize(("oracle", "is_reported"), [({"solver": "gd"}, True), ({"iterations": 3}, False)])
def test_direct_oracle_is_reported_unless_it_stops_early_on_purpose(oracle, is_reported):
    lowering = mc.compile(mc.loads(SCALAR % "x**2", {"oracle": {"name": "direct"} | oracle})).lowering
    records = [{"step": 1, "solvers": {"oracle": {"iterations": 100, "residual": 0.5}}}]
    assert ("oracle" in find_unconverged_solves(records, lowering)) == is_reported


def test_frozen_weights_stay_and_are_not_in_the_clipping_norm(tmp_path):
    text = LINEAR.replace("nodes: [", "nodes: [{name: fixed, op: dense, features: 3, frozen: true}, ")
    section = {"name": "adamw", "learning_rate": 0.1, "weight_decay": 0.3, "clip_norm": 0.5}
    changes = {"optimizer": section, "train.batch_size": 101, "train.steps": 4, "train.seed": 3}
    run = mc.run(mc.loads(text), changes, tmp_path, data={"x": X, "y": Y}, report=False)
    fixed = jax.device_get(run.program.init(jax.random.key(3))["fixed"])
    assert jax.tree.all(jax.tree.map(np.array_equal, run.weights["fixed"], fixed))
    design, weights = np.c_[X @ fixed["kernel"] + fixed["bias"], np.ones(101)], np.zeros((4, 1))
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1, weight_decay=0.3))
    state = optimizer.init(weights)
    for _ in range(4):
        updates, state = optimizer.update(design.T @ (design @ weights - Y) / 101, state, weights)
        weights = weights + updates
    np.testing.assert_allclose(flat(run.weights), weights, rtol=1e-6)


def test_statistics_move_once_a_step_and_evaluation_drops_nothing(tmp_path):
    nodes = "nodes: [{name: norm, op: batch_norm, momentum: 0.5}, {op: dropout, probability: 0.5}, "
    changes = {"rules.states": "mbp", "train.batch_size": 101, "train.steps": 3}
    run = mc.run(mc.loads(LINEAR.replace("nodes: [", nodes)), changes, tmp_path, data={"x": X, "y": Y}, report=False)
    saved = mc.load_run(tmp_path)
    np.testing.assert_allclose(saved.buffers["norm"]["mean"], (1 - 0.5**3) * X.mean(0))
    outputs = saved.program.forward(saved.weights, {"x": X}, buffers=saved.buffers)
    assert run.summary["train_loss"] == pytest.approx(np.mean((outputs - Y) ** 2) / 2)


def evaluated(monkeypatch, overrides, targets):
    """The metrics of fresh weights over chunks of 40, 40 and 21 rows, with the weights and the outputs."""
    monkeypatch.setattr(evaluation, "chunk_size", lambda layout: 40)
    model = graph({"nodes.fit.init": "normal", "train.batch_size": 10} | overrides, data={"x": X, "y": targets})
    own = Trainer(model, dataset_of(model))
    shapes = own.lowering.shapes["fit"]
    weights = {name: np.random.default_rng(1).normal(size=leaf.shape) for name, leaf in shapes.items()}
    return own.evaluate({"fit": weights}, {}, ["train"]), weights, X @ weights["kernel"] + weights["bias"]


@pytest.mark.parametrize(
    ("loss", "outputs", "declared"),
    [("cross_entropy", 4, {"dtype": "int"}), ("squared_error", 4, {"shape": [4]}), ("binary_cross_entropy", 1, {})],
)
def test_classification_metrics(monkeypatch, loss, outputs, declared):
    labels = np.arange(101) % max(outputs, 2)
    changes = {"objective.op": loss, "nodes.fit.features": outputs, "inputs.y": declared}
    found, _, scores = evaluated(monkeypatch, changes, labels)
    predicted = scores.argmax(1) if outputs > 1 else scores[:, 0] > 0
    assert found["train_accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert found["train_macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_regression_metrics_are_in_the_targets_units_and_a_penalty_counts_once(monkeypatch, reduction):
    targets = np.c_[1000 + 50 * Y, X[:, 0]]
    terms = [
        {"op": "squared_error", "target": "y", "reduction": reduction},
        {"op": "squared_error", "from": "fit.bias"},
    ]
    changes = {"objective": terms, "nodes.fit.features": 2, "inputs.y.shape": [2], "data.standardize_target": True}
    found, weights, outputs = evaluated(monkeypatch, changes, targets)
    restored = outputs * targets.std(0) + targets.mean(0)
    penalty = np.sum(weights["bias"] ** 2) / 2 / (101 if reduction == "sum" else 1)
    assert found == pytest.approx({
        "train_loss": np.sum(((restored - targets) / targets.std(0)) ** 2) / 202 + penalty,
        "train_rmse": np.sqrt(metrics.mean_squared_error(targets, restored)),
        "train_mae": metrics.mean_absolute_error(targets, restored),
        "train_r2": metrics.r2_score(targets, restored, multioutput="variance_weighted"),
    })  # fmt: skip


def test_accuracy_counts_the_real_positions_of_sequences():
    text = """
    dtype: float64
    inputs: {x: {shape: [3, 1], mask: real}, y: {shape: [3], dtype: int}, real: {shape: [3], dtype: bool}}
    nodes: [{name: fit, op: dense, features: 2, bias: false}]
    objective: {op: cross_entropy, target: y}
    """
    labels, real = (X + Y > 0).astype(int), np.arange(3) <= np.arange(101)[:, None] % 3
    model = graph(text=text, data={"x": X[..., None], "y": labels, "real": real})
    found = Trainer(model, dataset_of(model)).evaluate({"fit": {"kernel": np.array([[0.0, 1.0]])}}, {}, ["train"])
    assert found["train_accuracy"] == pytest.approx(((X > 0) == labels)[real].mean())


@pytest.mark.parametrize(
    ("overrides", "data", "message"),
    [
        ({"alpha": "auto"}, DATA, "`alpha: auto` compares the costs.*raise batch_size from 50 to 101"),
        ({"train.tol": 1e-3}, DATA, "`tol` compares"),
        ({"train.patience": 3}, {"x": X, "y": Y}, "no validation rows"),
        ({"train.monitor": "accuracy"}, DATA, "no accuracy; use one of: loss, rmse"),
        ({"train.devices": 999}, DATA, "999 devices are asked for"),
        ({"train": {"epochs": 2**31 - 1, "batch_size": 1}}, DATA, "take at most"),
        ({}, None, "nothing feeds the inputs x, y"),
    ],
)
def test_refusals_leave_no_folder(tmp_path, overrides, data, message):
    with pytest.raises(mc.SpecError, match=message):
        mc.run(mc.loads(LINEAR), overrides, tmp_path / "run", data=data, report=False)
    assert not (tmp_path / "run").exists()
