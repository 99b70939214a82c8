"""The running statistics of `batch_norm`: frozen nodes, short batches and padded loop steps."""

import jax
import numpy as np
import pytest
from reference import assert_close, compiled, normal, random_weights

import moreau_compile as mc
from moreau_compile.training.batches import PADDING, Batches

SPEC = """
    inputs: {x: {shape: [2]}}
    blocks: {unit: {nodes: [batch_norm]}}
    nodes: [position, $node]
    objective: {op: squared_error}
"""


@pytest.mark.parametrize(
    "node",
    [{"op": "batch_norm"}, {"op": "unit"}, {"op": "scan", "length": 1, "body": ["batch_norm"]}],
    ids=lambda node: node["op"],
)
def test_frozen_node_uses_and_keeps_its_running_statistics(node):
    program = compiled(SPEC, node=node | {"frozen": True, "rules": {"states": {"rule": "ibp", "damping": 1}}})
    weights, batch = random_weights(program), normal(0, x=(3, 2))
    buffers = jax.tree.map(lambda leaf: leaf + 2, program.init_buffers())
    result = program.apply(weights, batch, buffers=buffers)
    bias, scale = jax.tree.leaves({name: value for name, value in weights.items() if name != "position"})
    slope = scale / np.sqrt(3 + 1e-5)
    output = slope * (batch["x"] + weights["position"]["table"] - 2) + bias
    assert_close(result.buffers, buffers, 0)
    assert_close(result.loss, (output**2).sum() / 6)
    # Each example has its own ridge problem, whose matrix is diagonal.
    assert_close(result.directions["position"]["table"], (slope * output / (slope**2 + 1)).mean(0))


def test_frozen_node_requires_buffers_in_training():
    program = compiled(SPEC, node={"op": "batch_norm", "frozen": True})
    with pytest.raises(mc.SpecError, match="needs its running statistics"):
        program.apply(random_weights(program), normal(0, x=(3, 2)))


def test_loop_step_without_valid_rows_keeps_its_running_statistics():
    program = compiled("""
        inputs: {x: {shape: [2, 1], mask: is_valid}, is_valid: {shape: [2], dtype: bool}}
        nodes: [{op: scan, along: x, carry_shape: 1, body: [{op: batch_norm, from: x}]}]
        objective: {op: squared_error}
    """)
    batch = normal(0, x=(3, 2, 1)) | {"is_valid": np.array([[True, False]] * 3)}
    (statistics,) = program.apply(random_weights(program), batch).buffers.values()
    assert_close(statistics["variance"], np.array([[0.9 + 0.1 * batch["x"][:, 0].var()], [1]]))


def build_spec(shape):
    return mc.loads(f"""
        dtype: float64
        inputs: {{x: {{shape: {shape}}}}}
        nodes: [batch_norm, position]
        objective: {{op: squared_error}}
    """)


def test_running_statistics_weight_each_batch_by_its_rows(tmp_path):
    data, expected = normal(0, x=(10, 2)), np.array([[0.0, 0.0], [1.0, 1.0]])
    for rows in Batches(10, 4).order(0, 0, 6):
        values = data["x"][rows[rows != PADDING]]
        expected += 0.1 * len(values) / 4 * ([values.mean(0), values.var(0)] - expected)
    run = mc.run(build_spec([2]), {"train": {"batch_size": 4, "epochs": 2}}, tmp_path / "run", data=data, report=False)
    assert_close(run.buffers["batch_norm"], {"mean": expected[0], "variance": expected[1]})


def test_run_rejects_batches_of_one_value_per_channel(tmp_path):
    with pytest.raises(mc.SpecError, match="one value per channel"):
        mc.run(build_spec([2]), {"train.batch_size": 1}, tmp_path / "run", data=normal(0, x=(4, 2)))
    assert not list(tmp_path.iterdir())
