"""Predictions and exports, against NumPy on the saved weights."""

import csv
import io
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, softmax
from test_data import IMAGES, dense, graph_for, idx_source
from test_format_1 import FIXTURES
from test_init import limit_file_size
from typer.testing import CliRunner

import moreau_compile as mc
from moreau_compile.cli.app import app
from moreau_compile.cli.finished import _write_to_stdout
from moreau_compile.data import Preprocessing, load_dataset
from moreau_compile.runs.export import exported
from moreau_compile.runs.finished import Run
from moreau_compile.runs.spreadsheet import write_csv

X = np.random.default_rng(0).normal(size=(40, 2)) * [1, 100] + [0, 5000]
NAMES = np.array(["=1+1", "<b>x</b>", "plain"])
SPEC = """
dtype: float64
nodes: [{name: out, op: dense, features: 3}]
objective: {op: cross_entropy, target: y}
data: {source: csv, target: y, id: id, standardize: true}
train: {steps: 5}
"""


def table(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def trained(place, targets, changes):
    """A saved run, and its outputs for the training rows as NumPy computes them."""
    path = table(place / "train.csv", id=[f"r{row}" for row in range(40)], a=X[:, 0], b=X[:, 1], y=targets)
    mc.run(mc.loads(SPEC, {"data.path": path} | changes), out=place / "run", report=False)
    path.unlink()
    run = mc.load_run(place / "run")
    return run, (X - X.mean(0)) / X.std(0) @ np.array(run.weights["out"]["kernel"]) + np.array(
        run.weights["out"]["bias"]
    )


def test_predictions_have_class_names_and_ids_in_row_order(tmp_path):
    run, scores = trained(tmp_path, NAMES[np.arange(40) % 3], {"data.categorical": "y"})
    columns = run.predict(table(tmp_path / "new.csv", b=X[::-13, 1], id=["007", "@x", "-3", "z"], a=X[::-13, 0]))
    classes = run.preprocessing.classes
    assert list(columns) == ["id", "prediction", *(f"probability_{name}" for name in classes)]
    assert columns["id"] == ["007", "@x", "-3", "z"]
    assert columns["prediction"].tolist() == [classes[best] for best in scores[::-13].argmax(1)]
    np.testing.assert_allclose(np.transpose(list(columns.values())[2:]), softmax(scores[::-13], axis=1))


def test_binary_prediction_has_both_probabilities(tmp_path):
    changes = {"objective.op": "binary_cross_entropy", "nodes.out.features": 1}
    run, scores = trained(tmp_path, np.where(X[:, 0] > 0, "yes", "no"), changes)
    columns = run.predict({"a": X[:, 0], "b": X[:, 1]})
    np.testing.assert_allclose(columns["probability_yes"], expit(scores[:, 0]))
    assert columns["prediction"].tolist() == np.where(scores[:, 0] > 0, "yes", "no").tolist()


USE_EXPORT = """
import sys
sys.modules["moreau_compile"] = None
import jax, numpy as np
jax.config.update("jax_enable_x64", True)
model = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
x = np.load("x.npy")
np.save("y.npy", np.concatenate([model.call({"features": part}) for part in (x[:1], x[1:])]))
"""


def test_quantities_and_exports_are_in_the_original_units(tmp_path):
    targets = 3 * X[:, 1] + X[:, 0]
    changes = {"objective.op": "squared_error", "nodes.out.features": 1, "data.standardize_target": True}
    run, outputs = trained(tmp_path, targets, changes)
    expected = outputs[:, 0] * targets.std() + targets.mean()
    np.testing.assert_allclose(run.predict(X)["prediction"], expected)
    (tmp_path / "model.jax").write_bytes(exported(run).serialize())
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", USE_EXPORT], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy")[:, 0], expected)


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        ("=1+1", "'=1+1"), ("+a", "'+a"), ("-1+1", "'-1+1"), ("@x", "'@x"), ("\t=1", "'\t=1"), (" =1", "' =1"),
        ("-3", "-3"), (-0.5, "-0.5"), ('a,"b"\nç', 'a,"b"\nç'), ("<b>x</b>", "<b>x</b>"), (None, ""),
    ],
)  # fmt: skip
def test_text_stays_text_in_a_spreadsheet(cell, written):
    write_csv(file := io.BytesIO(), {"=name": [cell], "number": np.float32([0.1])})
    assert list(csv.reader(io.StringIO(file.getvalue().decode(), newline=""))) == [
        ["'=name", "number"],
        [written, "0.1"],
    ]


def build_run(graph, dataset):
    """A run with random weights, which is enough to test how its inputs are converted."""
    weights = jax.tree.map(lambda leaf: np.random.default_rng(0).normal(size=leaf.shape), graph.weight_shapes())
    return Run(Path(), {}, graph, weights, {}, [], Preprocessing.from_json(dataset.preprocessing.to_json()))


def build_image_run(directory):
    source = idx_source(directory, standardize=True)
    graph = graph_for(source, [dense(3)])
    graph.sections["data"] = source
    return build_run(graph, load_dataset(source, graph))


@pytest.mark.parametrize("form", ["table", "arrays", "byte images", "float images"])
def test_prediction_of_a_row_does_not_depend_on_other_rows(tmp_path, form):
    random, count = np.random.default_rng(1), 24
    cells = {
        "code": ["01", "02", "1", "X", "3.1", "3.10", ""],
        "region": ["NA", "EU", "eu.", "Asia", "?"],
        "amount": ["1.250", "0.5", "1,200", "$7", "2e3", "n/a", "12"],
        "index": ["4", "7"],
    }
    if form == "table":
        columns = {name: np.resize(values, count) for name, values in cells.items()}
        path = table(tmp_path / "a.csv", **columns, y=np.arange(count) % 3)
        keys = {"features": ["code", "region", "amount"], "categorical": "code", "keep_case": False, "id": []}
        graph = mc.loads(SPEC, {f"data.{key}": value for key, value in (keys | {"path": path, "missing": 0}).items()})
        run = build_run(graph, load_dataset(graph.sections["data"], graph))
        columns = {name: random.choice([*values, "9"], count) for name, values in cells.items()}
    elif form == "arrays":
        graph = mc.loads(SPEC, {"data": {"source": "arrays", "values": {"x": X, "y": np.arange(40) % 3}}})
        run, rows = build_run(graph, load_dataset(graph.sections["data"], graph)), X[:count]
    else:
        run, rows = build_image_run(tmp_path), random.integers(0, 256, (count, 4, 6), np.uint8)
        rows[:6] %= 2
        if form == "float images":
            rows = rows / 255
            rows[7, 0, 0] = 2

    def predict(indices):
        if form == "table":
            data = table(tmp_path / "new.csv", **{name: column[indices] for name, column in columns.items()})
        return np.array([*run.predict(data if form == "table" else rows[indices]).values()][-3:]).T

    expected = predict(np.arange(count))
    for indices in [*np.arange(count)[:, None], *random.integers(0, count, (10, 3))]:
        np.testing.assert_allclose(predict(indices), expected[indices], rtol=1e-5, atol=1e-5)


def test_pixel_units_follow_the_dtype(tmp_path):
    run, images = build_image_run(tmp_path), IMAGES[:3] / 255
    images[0, 0, 0] = 2
    (layer,), scaling = run.weights.values(), run.preprocessing.scalings["image"]
    expected = (images.reshape(3, -1) - scaling.mean) / scaling.deviation @ layer["kernel"] + layer["bias"]
    np.testing.assert_allclose(np.transpose([*run.predict(images).values()]), expected, atol=1e-4)
    for data, message in [
        (IMAGES.astype(float), r"far outside \[0, 1\].*integer dtype"),
        (images.transpose(0, 2, 1), r"has shape \(4, 6, 1\), but .* has \(6, 4\)"),
        (np.ma.masked_less(images, 0.1), "masked array"),
        (table(tmp_path / "a.csv", **{f"p{index}": [0.5] for index in range(24)}), "not a stored pixel"),
    ]:
        with pytest.raises(mc.SpecError, match=message):
            run.predict(data)


def test_channels_first_images_are_refused_by_a_flat_model(tmp_path):
    np.zeros((2, 3073), np.uint8).tofile(tmp_path / "data_batch_1.bin")
    graph = mc.loads(SPEC, {"data": {"source": "cifar10", "path": tmp_path}})
    with pytest.raises(mc.SpecError, match="channels last"):
        build_run(graph, load_dataset(graph.sections["data"], graph)).predict(np.zeros((2, 3, 32, 32), np.uint8))


def test_measurement_named_no_is_a_feature_of_a_run_trained_on_arrays(tmp_path):
    graph = mc.loads(SPEC, {"data": {"source": "arrays", "values": {"x": X, "y": np.arange(40) % 3}}})
    run, columns = build_run(graph, load_dataset(graph.sections["data"], graph)), {"NO": [3, 9], "CO": [1, 1]}
    for data in (table(tmp_path / "a.csv", **columns), pa.table(columns)):
        np.testing.assert_equal(dict(run.predict(data)), dict(run.predict(np.array([[3, 1], [9, 1]]))))


def test_large_offsets_survive_prediction_and_export_in_float32(tmp_path, without_x64):
    x, y = 1.7e9 + 100 * X[:, :1], 1.7e9 + 60 * X[:, 0]
    data = {"source": "arrays", "values": {"x": x, "y": y}, "standardize": True, "standardize_target": True}
    graph = mc.loads(SPEC, {"data": data, "dtype": "float32", "objective.op": "squared_error", "nodes.out.features": 1})
    run = build_run(graph, load_dataset(graph.sections["data"], graph))
    run.weights["out"] = {"kernel": np.ones((1, 1), np.float32), "bias": np.zeros(1, np.float32)}
    np.testing.assert_allclose(run.predict(x)["prediction"], y, rtol=0, atol=1e-3)
    model = exported(run)
    with jax.enable_x64(True):
        np.testing.assert_allclose(np.asarray(model.call({"x": x}))[:, 0], y, rtol=0, atol=1e-3)


def test_command_reports_counts_on_stderr():
    result = CliRunner().invoke(
        app, ["predict", *(str(FIXTURES / name) for name in ("table", "homes.csv")), "--no-cache"]
    )
    empty_count = (FIXTURES / "homes.csv").read_text().count(",,")
    assert result.stderr == f"filled cells: {empty_count} (area {empty_count})\n"
    assert result.stdout.splitlines()[0] == "listing,prediction" and len(result.stdout.splitlines()) == 65


def test_full_disk_leaves_no_partial_predictions(tmp_path, monkeypatch):
    (path := tmp_path / "out.csv").write_text("earlier\n")
    with path.open("a") as file, limit_file_size(100):
        monkeypatch.setattr(sys, "stdout", file)
        with pytest.raises(mc.RunError, match="cannot write the predictions"):
            _write_to_stdout({"prediction": np.arange(1000)})
    assert path.read_text() == "earlier\n"
