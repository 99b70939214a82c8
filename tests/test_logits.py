"""A cross-entropy refuses probabilities."""

import numpy as np
import pytest
from reference import compiled

import moreau_compile as mc
from moreau_compile.graph.existing_run import assume_existing_run

SPEC = """
    inputs: {x: {shape: [2]}, y: {shape: $shape, dtype: int}}
    nodes: $nodes
    objective: {op: $loss, target: y}
"""
DENSE = {"op": "dense", "features": 2}


def compile_graph(nodes, loss):
    return compiled(SPEC, nodes=nodes, loss=loss, shape=[] if loss == "cross_entropy" else [2])


@pytest.mark.parametrize(
    ("nodes", "loss"),
    [
        ([DENSE, "sigmoid"], "binary_cross_entropy"),
        ([DENSE, {"op": "expr", "expr": "clip(1 / (1 + exp(-x)), 0.01, 0.99)"}], "binary_cross_entropy"),
        ([DENSE, "softmax"], "cross_entropy"),
        ([DENSE, "sigmoid"], "cross_entropy"),
        ([DENSE | {"activation": "sigmoid"}], "binary_cross_entropy"),
        ([DENSE, "softmax", {"op": "reshape", "shape": [1, 2]}, "dropout", "flatten"], "cross_entropy"),
        ([DENSE, {"op": "expr", "expr": "sigmoid(2 * x)"}, {"op": "expr", "expr": "x[::-1]"}], "binary_cross_entropy"),
        ([{"op": "scan", "length": 2, "body": [DENSE, "softmax"]}], "cross_entropy"),
    ],
)
def test_probabilities_into_a_cross_entropy_are_refused(nodes, loss):
    with pytest.raises(mc.SpecError, match=rf"<spec>:5: the objective: {loss} takes logits.*; remove the s"):
        compile_graph(nodes, loss)


@pytest.mark.parametrize("nodes", [[DENSE, "sigmoid", DENSE], [DENSE, "log_softmax"]])
def test_logits_computed_from_probabilities_are_accepted(nodes):
    assert "cross_entropy" in compile_graph(nodes, "cross_entropy").explain()


def test_run_that_was_trained_on_probabilities_still_predicts(tmp_path):
    spec = "inputs: {x: {shape: [2]}, y: {dtype: int}}\nnodes: [{op: dense, features: 2}, softmax]\n"
    with assume_existing_run():
        graph = mc.loads(spec + "objective: {op: cross_entropy, target: y}\ntrain: {steps: 1}")
        mc.run(graph, out=tmp_path / "run", data={"x": np.eye(2), "y": np.arange(2)}, report=False)
    run = mc.load_run(tmp_path / "run")
    logits = run.weights["dense"]["kernel"] + run.weights["dense"]["bias"]
    assert run.predict(np.eye(2))["prediction"].tolist() == logits.argmax(-1).tolist()
