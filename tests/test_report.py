"""report.html, the measures behind it, and the picture of a graph."""

import json
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import moreau_compile as mc
from moreau_compile.cli.app import app
from moreau_compile.report import run_page, run_plots
from moreau_compile.report.drawing import styled
from moreau_compile.report.graph_picture import graph_picture
from moreau_compile.runs import reporter
from moreau_compile.runs.recorder import Display

ODD = "_<b>x</b>$a$"
NETWORK = f"""\
name: </title><script>alert(1)</script>
dtype: float64
inputs: {{x: {{shape: [3]}}, y: {{shape: [2]}}}}
nodes:
  - {{name: {ODD}, op: dense, features: 4, bias: false, rules: {{weights: {{rule: ibp, damping: 0.3}}}}}}
  - {{name: =1+1, op: dense, features: 2, rules: {{weights: {{rule: ibp, solver: gd, iterations: 1}}}}}}
objective: {{op: squared_error, target: y}}
optimizer: {{learning_rate: 0.1}}
train: {{steps: 4, evaluate_every: 2}}
"""
CART = """\
dtype: float64
nodes:
  - name: cart
    op: ode
    length: 6
    dt: 0.5
    start: {place: 1, speed: 0}
    controls: {push: {init: 0, bounds: [-0.25, 2]}}
    derivatives: {place: speed, speed: push}
objective: {op: expr, expr: place**2}
optimizer: {learning_rate: 0.2}
train: {steps: 3}
"""
X, Y = np.split(np.random.default_rng(0).normal(size=(9, 5)), [3], axis=1)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Report(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(Path(folder, "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


class Notes(Display):
    def __init__(self):
        self.said = []

    def say(self, message):
        self.said.append(message)


def train(overrides=None, **options):
    return mc.run(mc.loads(NETWORK), overrides, data={"x": X, "y": Y}, **options)


def test_the_measures_match_closed_forms_and_change_no_weight():
    run, plain = train(display=(notes := Notes())), train(report=False)
    assert not notes.said and not (plain.folder / "report.html").exists()
    jax.tree.map(np.testing.assert_array_equal, run.weights, plain.weights)

    first, second = run.weights[ODD], run.weights["=1+1"]
    error = X @ first["kernel"] @ second["kernel"] + second["bias"] - Y
    costate = error @ second["kernel"].T
    gradient = X.T @ costate / len(X)
    direction = np.linalg.solve(X.T @ X / len(X) + 0.3 * np.eye(3), gradient)
    cosine = np.sum(gradient * direction) / np.linalg.norm(gradient) / np.linalg.norm(direction)
    nodes = run.metrics[-1]["nodes"]
    assert nodes[ODD] == pytest.approx(
        {"costate_norm": np.linalg.norm(costate) / 3, "angle": np.degrees(np.arccos(cosine))}
    )
    assert nodes["=1+1"]["costate_norm"] == pytest.approx(np.linalg.norm(error) / 3)

    report = Report(run.folder)
    assert not {"b", "script", "link", "img"} & set(report.tags)
    assert all(link.startswith("#") for link in report.links)
    # The name is in two legends and in the tables, and the solver that stops at its cap shows its true residual.
    assert report.texts.count(ODD) >= 4 and f"{ODD}: dense" in report.texts
    residual = run.metrics[-1]["solvers"]["=1+1.weights"]["residual"]
    assert residual > 1e-3 and f"{residual:.3g}" in report.texts


def test_the_names_of_columns_and_classes_stay_text():
    Path("odd.csv").write_text("=1+1,<b>x</b>\n0.5,<i>a</i>\n1.5,=2+2\n")
    data = {"source": "csv", "path": "odd.csv", "target": "<b>x</b>", "features": "=1+1", "categorical": "<b>x</b>"}
    spec = "nodes: [{op: dense, features: 2}]\nobjective: {op: cross_entropy, target: y}\ntrain: {steps: 1}"
    report = Report(mc.run(mc.loads(spec, {"data": data})).folder)
    assert not {"b", "i"} & set(report.tags) and any("<b>x</b>" in text and "=1+1" in text for text in report.texts)


def test_a_run_that_fails_before_any_evaluation_has_a_report_with_its_nodes():
    with pytest.raises(mc.RunError, match="diverged"):
        train({"optimizer.learning_rate": 1e6, "train.evaluate_every": 100}, out="out")
    texts = Report("out").texts
    assert any(text.startswith("The run diverged at step") for text in texts) and "Co-state norm" in texts


def test_a_trajectory_is_that_of_the_final_controls(monkeypatch):
    drawn, trajectories = [], run_plots.trajectories
    monkeypatch.setattr(run_plots, "trajectories", lambda *given: drawn.extend(trajectories(*given)) or drawn)
    run = mc.run(mc.loads(CART))
    push = np.asarray(run.weights["cart"]["push"])
    speed = np.append(0, np.cumsum(push / 2))
    place, _, control = drawn
    np.testing.assert_allclose(place.lines[0].get_xydata().T, [np.arange(7) / 2, 1 + (np.cumsum(speed) - speed) / 2])
    np.testing.assert_allclose(control.lines[0].get_ydata()[:-1], push)
    assert [line.get_ydata()[0] for line in control.lines[1:]] == [-0.25, 2] and push.min() == -0.25
    assert "Control push, within [-0.25, 2]" in Report(run.folder).texts


def test_the_fitted_weights_of_an_ode_are_listed():
    run = mc.run(mc.loads(CART, {"nodes.cart.weights.drag.init": 0.3, "nodes.cart.derivatives.speed": "push - drag"}))
    texts = Report(run.folder).texts
    assert texts[texts.index("cart.drag") + 1] == f"{run.weights['cart']['drag']:.6g}" != "0.3"
    assert "cart.push" not in texts


def test_failures_to_probe_and_to_draw_lose_nothing(monkeypatch):
    monkeypatch.setattr(reporter, "sample", lambda *_: 1 / 0)
    monkeypatch.setattr(run_page, "graph_picture", lambda *_: 1 / 0)
    run = mc.run(mc.loads(CART), display=(notes := Notes()))
    assert json.loads((run.folder / "summary.json").read_text())["status"] == "completed"
    assert len(notes.said) == 2 and all("division by zero" in note for note in notes.said)
    assert {"Cost", "cannot draw 'The graph and its rules': division by zero"} <= set(Report(run.folder).texts)


@pytest.mark.parametrize("repeat", [50, 200])
def test_no_text_overlaps_in_the_picture_of_a_long_graph(repeat):
    graph = mc.loads(f"""
        inputs: {{x: {{shape: [2]}}, y: {{shape: [2]}}}}
        blocks: {{unit: {{nodes: [{{op: dense, features: 2}}, {{op: add, from: [input, dense]}}]}}}}
        nodes: [{{name: stage, op: unit, repeat: {repeat}, rules: {{weights: ibp}}}}]
        objective: {{op: squared_error, target: y}}""")
    with styled():
        figure = graph_picture(graph, mc.compile(graph).lowering, 8)
        figure.draw_without_rendering()
        texts = figure.axes[0].texts
        left, bottom, right, top = np.transpose([text.get_window_extent().extents for text in texts if text.get_text()])
    assert (
        (left[:, None] < right) & (right[:, None] > left) & (bottom[:, None] < top) & (top[:, None] > bottom)
    ).sum() == len(left)
    assert min(left.min(), bottom.min()) >= 0 and right.max() <= figure.bbox.width
    written = {text.get_text() for text in texts}
    assert {"stage/1/dense", f"stage/{repeat}/add", "y"} <= written
    assert ("… 102 more …" in written) == (repeat == 200)


def test_explain_draws_a_picture_and_replaces_no_file():
    Path("cart.yaml").write_text(CART)

    def explain(*options):
        return CliRunner().invoke(app, ["explain", "cart.yaml", "--picture", *options]).exit_code

    assert [explain("a.png"), explain("a.png"), explain("a.png", "--force"), explain("cart.yaml", "--force")] == [
        0,
        2,
        0,
        2,
    ]
    assert Path("a.png").read_bytes().startswith(b"\x89PNG") and Path("cart.yaml").read_text() == CART
    assert explain("a.svg") == 0 and "cart: ode, 6 steps" in Path("a.svg").read_text(encoding="utf-8")
