"""Sweeps: what they share between runs, what they record, and how they rank."""

import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from spec_samples import PENDULUM

import moreau_compile as mc
from moreau_compile.report import sweep_plots
from moreau_compile.report.drawing import styled
from moreau_compile.report.ranking import Standing, Trial, ranked
from moreau_compile.runs import sweep as sweeping
from moreau_compile.runs import sweep_results
from moreau_compile.runs.recorder import Display
from moreau_compile.runs.sweep_variants import parse_vary
from moreau_compile.training.skeleton import objective_skeleton

RATE = "optimizer.learning_rate"
BOWL = """\
name: bowl
dtype: float64
nodes: [{name: point, op: expr, expr: w, weights: {w: {init: 1}}}]
objective: {op: expr, expr: x**2 / 2}
train: {steps: 20, evaluate_every: 1}
"""
LINE = """\
dtype: float64
nodes: [{name: fit, op: dense, features: 1}]
objective: {op: squared_error, target: y}
data: {source: csv, path: line.csv, target: y, validation: 0.25, test: 0.25}
optimizer: {learning_rate: 0.1}
train: {epochs: 3, batch_size: 4, seed: 5}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bowl.yaml").write_text(BOWL)
    Path("line.yaml").write_text(LINE)
    x = np.random.default_rng(0).normal(size=24)
    np.savetxt("line.csv", np.c_[x, 2 * x + np.sin(9 * x)], delimiter=",", header="x,y", comments="")


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(sweep_results, "_save_pictures", lambda *_: None)


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_eight_rates_share_one_compile_and_the_one_that_diverges_is_recorded():
    rates = [0.05, 0.1, 30, 0.2, 0.3, 0.5, 0.7, 0.9]
    sweep = mc.sweep("bowl.yaml", {RATE: rates}, until="train_loss=1e-3", rank="steps_to_goal", out="out")
    rows = {float(row[RATE]): row for row in read("out/results.csv")}
    assert sum(float(row["compile_seconds"]) > 0 for row in rows.values()) == 1
    failed = rows.pop(30)
    assert (failed["status"], failed["rank"], failed["train_loss"]) == ("diverged", "8", "")
    assert "learning_rate" in failed["error"]
    for rate, row in rows.items():
        losses = (1 - rate) ** (2 * np.arange(21)) / 2
        assert float(row["train_loss"]) == pytest.approx(losses[-1], rel=1e-9)
        assert row["steps_to_goal"] == (str(np.argmax(losses <= 1e-3)) if losses[-1] <= 1e-3 else "")
    assert [standing.labels[RATE] for standing in sweep.ranking] == [
        "0.9",
        "0.7",
        "0.5",
        "0.3",
        "0.2",
        "0.1",
        "0.05",
        "30",
    ]

    curve = [row for row in read("out/curves.csv") if (row[RATE], row["metric"]) == ("0.5", "train_loss")]
    np.testing.assert_allclose([float(row["value"]) for row in curve], 0.25 ** np.arange(1, 21) / 2)
    assert [path.parent for path in Path("out").rglob("*.safetensors")] == [sweep.best]
    assert not list(Path("out").rglob("*.npz"))
    assert all(Path("out", name).read_bytes().startswith(b"\x89PNG") for name in ("curves.png", "step-sizes.png"))
    assert Path("out/report.html").read_text(encoding="utf-8").count("<svg") == 2


def test_a_cell_equals_a_run_of_its_own_and_the_data_is_read_once(no_pictures, monkeypatch):
    loads, load = [], sweeping.load_run_dataset
    monkeypatch.setattr(sweeping, "load_run_dataset", lambda *given: loads.append(given) or load(*given))
    vary = {"rules.weights": [{"rule": "ibp", "damping": 1}, mc.IBP(damping=3), "gbp"]}
    sweep = mc.sweep("line.yaml", vary, seeds=2, keep_weights=True)
    assert (len(loads), sweep.rank, sweep.folder) == (1, "validation_loss", Path("runs/model-sweep-1"))
    assert sum(row["compile_seconds"] > 0 for row in sweep.results) == 2
    assert len(list(sweep.folder.rglob("checkpoint.npz"))) == 6
    means = [np.mean([trial.summary["validation_loss"] for trial in standing.trials]) for standing in sweep.ranking]
    assert means == sorted(means)

    alone = mc.run("line.yaml", {"rules.weights": mc.IBP(damping=3), "train.seed": 6}, report=False)
    (cell,) = (row for row in sweep.results if row["seed"] == 6 and "damping: 3" in row["rules.weights"])
    assert [cell[key] for key in ("train_loss", "test_loss")] == [alone.summary[k] for k in ("train_loss", "test_loss")]


def test_resuming_does_only_what_is_missing_or_has_changed(no_pictures, monkeypatch):
    started, run_with = [], sweeping.run_with

    class Interrupts(Display):
        def advanced(self, step, *_):
            if step == 5:
                signal.raise_signal(signal.SIGINT)

    def watched(trainer, graph, folder, resume, display, kind):
        started.append(graph.sections["optimizer"].learning_rate.start)
        return run_with(trainer, graph, folder, resume, Interrupts() if len(started) == 2 else display, kind)

    monkeypatch.setattr(sweeping, "run_with", watched)
    fixed = {"train.checkpoint_every": 5}
    with pytest.raises(KeyboardInterrupt, match="--out out --resume"):
        mc.sweep("bowl.yaml", {RATE: [0.1, 0.2]}, overrides=fixed, out="out")
    with pytest.raises(mc.SpecError, match="already holds a sweep"):
        mc.sweep("bowl.yaml", {RATE: [0.1, 0.2]}, overrides=fixed, out="out")
    sweep = mc.sweep("bowl.yaml", {RATE: ["1e-1", 0.2, 0.3]}, overrides=fixed, out="out", resume=True)
    assert started == [0.1, 0.2, 0.2, 0.3]
    assert [row["train_loss"] for row in sweep.results] == pytest.approx([r**40 / 2 for r in (0.7, 0.8, 0.9)])

    Path("bowl.yaml").write_text(BOWL.replace("init: 1", "init: 2"))
    sweep = mc.sweep("bowl.yaml", {RATE: [0.1]}, overrides=fixed, out="out", resume=True)
    assert [row["train_loss"] for row in sweep.results] == pytest.approx([2 * 0.9**40])


def test_resuming_notices_other_first_weights(no_pictures):
    def loss_from(start):
        save_file({"point.w": np.array(start)}, "start.safetensors")
        sweep = mc.sweep("bowl.yaml", {RATE: [0.1]}, 1, {"train.start_from": "start.safetensors"}, "out", True)
        return sweep.results[0]["train_loss"]

    assert [loss_from(2.0), loss_from(4.0)] == pytest.approx([2 * 0.9**40, 8 * 0.9**40])


def test_losses_under_different_objectives_rank_nothing_that_a_metric_can(no_pictures):
    # The smaller coefficient gives the smaller loss, and hardly trains.
    sweep = mc.sweep("line.yaml", {"objective.coefficient": [1e-3, 1]})
    good, bad = sweep.results
    assert (sweep.rank, good["objective.coefficient"]) == ("validation_rmse", "1")
    assert bad["validation_loss"] < good["validation_loss"] and "do not compare" in sweep.caption


@pytest.mark.parametrize(
    ("change", "compares"),
    [
        ({"objective.rule": "mbp"}, True), ({"constants.g": 9}, True), ({"nodes.swing.integrator": "rk4"}, True),
        ({"constants.effort": 2}, False), ({"nodes.swing.running_cost": "0"}, False), ({"constants.top": 3}, False),
    ],
)  # fmt: skip
def test_what_counts_as_another_objective(change, compares):
    base = {"constants.effort": 1, "constants.top": 1, "nodes.swing.running_cost": "effort * torque**2"}
    base |= {"objective.expr": "(theta - top)**2"}
    first, second = (objective_skeleton(mc.loads(PENDULUM, base | own)) for own in ({}, change))
    assert (first == second) == compares


def test_arrays_from_python_and_names_that_a_spreadsheet_would_run(no_pictures):
    graph = mc.load("line.yaml", {"data.validation": 0})
    x = np.linspace(-1, 1, 16)
    data = {name: values[:, None] for name, values in zip(graph.given, (x, 3 * x), strict=True)}
    sweep = mc.sweep(graph, {"name": ["=1+1", "<b>x</b>"]}, data=data, out="out")
    assert sweep.rank == "train_loss", "test rows alone must not rank"
    assert [row["name"] for row in read("out/results.csv")] == ["'=1+1", "<b>x</b>"]
    assert {row["name"] for row in read("out/curves.csv")} == {"'=1+1", "<b>x</b>"}
    assert json.loads((sweep.best / "summary.json").read_text())["steps"] == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {RATE: [0.1, -1, "fast"]}}, r"(?s)--vary optimizer.learning_rate: .*-1.*fast"),
        ({"vary": {"nodes.fti.features": [1]}}, "did you mean 'fit'"),
        ({"vary": {"train.monitor": ["loss", "accuracy"]}}, "has no accuracy"),
        ({"vary": {"data.path": ["line.csv", "gone.csv"]}}, "gone.csv"),
        ({"vary": {RATE: []}}, "a list of values"),
        ({"vary": {RATE: [1, 1]}}, "given twice"),
        ({"vary": {RATE: range(101), "alpha": range(100)}}, "limit of 10,000"),
        ({"vary": {"train.seed": [1, 2]}, "seeds": 2}, "both"),
        ({"seeds": 0}, "seeds"),
        ({"rank": "validation_los"}, "did you mean 'validation_loss'"),
        ({"rank": "test_loss", "overrides": {"data.test": 0}}, "data.test=0.1"),
        ({"rank": "seconds_to_goal"}, "--until"),
        ({"until": "0.05"}, "metric=value"),
        ({"until": "test_accuracy=90"}, "0.9 for 90%"),
        ({"out": "."}, "not a sweep's"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, message):
    before = sorted(Path().rglob("*"))
    with pytest.raises(mc.SpecError, match=message):
        mc.sweep("line.yaml", **arguments)
    assert sorted(Path().rglob("*")) == before


def test_commas_inside_brackets_split_nothing():
    texts = ["a=gbp,{rule: ibp, damping: 1e-1}", "b = [3,3], [5,5]", 'c="max(x, 0)",x']
    assert parse_vary(texts) == {
        "a": ["gbp", {"rule": "ibp", "damping": "1e-1"}],
        "b": [["3", "3"], ["5", "5"]],
        "c": ["max(x, 0)", "x"],
    }
    for bad in (["a"], ["a=1", "a=2"], ["a={b: 1"], ["a=max(x, 0)"]):
        with pytest.raises(mc.SpecError, match=r"^--vary a"):
            parse_vary(bad)


def standing(labels, *accuracies):
    def trial(seed, accuracy):
        records = [{"step": step, "seconds": step * (1.0 + seed), "loss": (1.0 + seed) / step} for step in (1, 2)]
        return Trial(seed, "", {"status": "completed" if accuracy else "diverged", "test_accuracy": accuracy}, records)

    return Standing(labels, [trial(*pair) for pair in enumerate(accuracies)])


def test_ranking_and_pictures_of_made_up_results():
    lucky, good, fair, other = (
        standing({"rule": "ibp", RATE: "1"}, 0.99, None),
        standing({"rule": "ibp", RATE: "1/10"}, 0.9, 0.8),
        standing({"rule": "ibp", RATE: "1e-2"}, 0.7, 0.7),
        standing({"rule": "gbp", RATE: "1"}, 0.6, 0.5),
    )
    ranking = ranked([lucky, fair, other, good], ["test_accuracy"])
    assert ranking == [good, fair, other, lucky]
    assert good.deviation("test_accuracy") == pytest.approx(0.1 / 2**0.5)
    with styled():
        (heat,) = sweep_plots.heat_map(ranking, "test_accuracy").axes
        _, by_seconds = sweep_plots.curves(ranking, "test_accuracy", None).axes
    assert [label.get_text() for label in heat.get_xticklabels()] == ["1e-2", "1/10", "1"]
    assert {text.get_position(): text.get_text() for text in heat.texts} == {
        (2, 0): "55.00%", (0, 1): "70.00%", (1, 1): "85.00%", (2, 1): "99.00%\n1 of 2 failed",
    }  # fmt: skip
    assert [line.get_xydata().tolist() for line in by_seconds.lines] == [[[1.5, 1.5], [3, 0.75]]] * 2
    assert {y for _, y in by_seconds.collections[0].get_paths()[0].vertices} == {0.5, 1, 2}
