"""`train.start_from` with safetensors files that other programs wrote."""

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import moreau_compile as mc
from moreau_compile.compiler.feed import initial_buffers
from moreau_compile.runs.start_from import load_initial_values

SPEC = """
dtype: float32
inputs: {x: {shape: [2]}, y: {}}
nodes: [{name: bn, op: batch_norm, from: x, frozen: true}, {name: fit, op: dense, features: 1}]
objective: {op: squared_error, target: y}
optimizer: {learning_rate: 0}
train: {steps: 2}
"""
# Every value is exact in bfloat16.
VALUES = {
    "bn.scale": [2, 0.5], "bn.bias": [1, -1], "bn.mean": [3, -2], "bn.variance": [4, 0.25],
    "fit.kernel": [[1.5], [-0.75]], "fit.bias": [0.125],
}  # fmt: skip
X = np.random.default_rng(0).normal(size=(8, 2))
DATA = {"x": X, "y": X[:, 0]}


def save_values(path, changes=None, dtype=np.float64):
    values = VALUES | (changes or {})
    save_file({name: np.array(value, dtype) for name, value in values.items() if value is not None}, path)
    return path


def load_values(path, overrides=None):
    lowering = mc.compile(mc.loads(SPEC, overrides)).lowering
    return load_initial_values(path, lowering.layout, lowering.shapes, initial_buffers(lowering.layout))


def test_running_statistics_are_loaded_and_every_unused_key_is_logged(tmp_path, caplog):
    unused = {f"head{index}.kernel": [1] for index in range(80)}
    path = save_values(tmp_path / "start.safetensors", unused, jnp.bfloat16)
    run = mc.run(mc.loads(SPEC), {"train.start_from": path}, tmp_path / "run", data=DATA, report=False)
    normalized = (X - [3, -2]) / np.sqrt(np.array([4, 0.25]) + 1e-5) * [2, 0.5] + [1, -1]
    np.testing.assert_allclose(run.predict({"x": X})["prediction"], normalized @ [1.5, -0.75] + 0.125, atol=1e-5)
    (message,) = (record.message for record in caplog.records if record.name == "moreau_compile")
    assert set(message.rpartition(": ")[2].split(", ")) == set(unused)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_other_float_dtypes_are_cast(tmp_path, dtype):
    initial = load_values(save_values(tmp_path / "start.safetensors", dtype=dtype))
    assert initial.weights["fit"]["kernel"].dtype == initial.buffers["bn"]["mean"].dtype == np.float32
    assert initial.weights["fit"]["kernel"].tolist() == VALUES["fit.kernel"] and not initial.warnings


def test_missing_values_of_trained_nodes_are_listed(tmp_path):
    path = save_values(tmp_path / "start.safetensors", {"bn.mean": None, "fit.bias": None})
    (warning,) = load_values(path, {"nodes.bn.frozen": False}).warnings
    assert "has no fit.bias, bn.mean" in warning


@pytest.mark.parametrize(
    ("changes", "dtype", "message"),
    [
        ({"bn.scale": None, "norm.scale": [1, 1]}, np.float32, r"no bn.scale, so a frozen .*unused keys: norm.scale"),
        ({"bn.variance": None}, np.float32, "no bn.variance, so a frozen"),
        ({"bn.mean": [1, 2, 3]}, np.float32, r"'bn.mean' has shape \(3,\) in .*, expected \(2,\)"),
        ({"bn.mean": [1, np.nan]}, np.float32, "'bn.mean' in .* is not finite"),
        ({"fit.bias": [1e300]}, np.float64, "'fit.bias' in .* is not finite in float32"),
        (dict.fromkeys(VALUES) | {"other": [1]}, np.float32, "none of this graph's weights, only other"),
        ({}, np.complex64, "is complex"),
        ({}, jnp.float8_e4m3fn, "F8_E4M3, and floats of under 16 bits cannot be read"),
    ],
)
def test_unusable_file_is_refused(tmp_path, changes, dtype, message):
    with pytest.raises(mc.SpecError, match=message):
        load_values(save_values(tmp_path / "start.safetensors", changes, dtype))


@pytest.mark.parametrize("function", [mc.run, mc.sweep])
def test_frozen_node_without_saved_weights_is_refused_before_any_file_is_written(tmp_path, function):
    spec = """
        nodes:
        - {name: base, op: expr, expr: w, weights: {w: {init: 1}}, frozen: true}
        - {name: head, op: expr, expr: x * w, weights: {w: {init: 1}}}
        objective: {op: expr, expr: x**2}"""
    save_file({"head.w": np.array(2.0)}, path := tmp_path / "start.safetensors")
    with pytest.raises(mc.SpecError, match=r"has no base\.w, so a frozen node"):
        function(mc.loads(spec, {"train.start_from": path}), out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [path]
