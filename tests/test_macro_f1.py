"""`macro_f1` for 0/1 targets, against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

import moreau_compile as mc
from moreau_compile.data import Arrays
from moreau_compile.training.trainer import Trainer, dataset_of


@pytest.mark.parametrize("label_count", [1, 4])
def test_macro_f1_matches_scikit_learn(label_count):
    generator = np.random.default_rng(0)
    # The third label is never predicted. The fourth is never predicted and never occurs.
    logits = (generator.normal(size=(60, 4)) - [0, 0.5, 9, 9])[:, :label_count]
    labels = logits + generator.normal(size=logits.shape) + [0, 0, 8, 0][:label_count] > 0
    graph = mc.Graph(dtype="float64")
    output = graph.add(mc.ops.Position(), graph.input("x", label_count))
    graph.objective(mc.ops.BinaryCrossEntropy(), output, target=graph.input("y", label_count))
    graph.sections["data"] = Arrays(values={"x": logits, "y": labels.astype(float)})
    metrics = Trainer(graph, dataset_of(graph)).evaluate({"position": {"table": np.zeros(label_count)}}, {}, ["train"])
    expected = f1_score(labels.squeeze(), logits.squeeze() > 0, average="macro", zero_division=0)
    assert metrics["train_macro_f1"] == pytest.approx(expected)
    assert metrics["train_accuracy"] == pytest.approx(np.mean(labels == (logits > 0)))
