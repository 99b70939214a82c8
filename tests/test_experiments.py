"""The experiments stay runnable and fair, and the full-size CIFAR-10 specs run on files in that format."""

import sys
from pathlib import Path

import numpy as np
import pytest
from test_data import idx_bytes

import moreau_compile as mc

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from experiments.contest import Contest, Method, Setup, contests  # noqa: E402

CONTESTS = {name: found for path in (ROOT / "experiments").glob("*.yaml") for name, found in contests(path).items()}


@pytest.fixture(scope="module")
def fashion(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("fashion"), np.random.default_rng(0)
    for name, shape, top in (("images-idx3", (100, 28, 28), 256), ("labels-idx1", (100,), 10)):
        (folder / f"train-{name}-ubyte").write_bytes(idx_bytes(random.integers(top, size=shape, dtype="u1")))
    return folder


@pytest.mark.parametrize("name", [name for name, contest in CONTESTS.items() if not contest.after])
def test_every_method_loads_and_has_the_same_weights_to_train(name, fashion, tmp_path):
    contest, shapes = CONTESTS[name], []
    for method in contest.methods:
        first = {key: values[0] for key, values in (method.tune | contest.vary).items()}
        shapes.append(contest.graph(method, Setup(tmp_path, fashion), first).weight_shapes())
    assert len(shapes) > 1 and all(own == shapes[0] for own in shapes)


def test_a_contest_takes_the_best_setting_to_new_seeds(tmp_path):
    spec = tmp_path / "bowl.yaml"
    spec.write_text("nodes: [{op: expr, expr: w, weights: {w: {init: 1}}}]\nobjective: squared_error")
    methods = [Method("plain", tune={"alpha": [0.1, 0.5]}), Method("proximal", {"objective.rule": "mbp"})]
    final = Contest("bowl", spec, methods, {"train.steps": 2, "alpha": 2}, seeds=2).run(Setup(tmp_path))
    found = [(row["spec"], row["seed"], row["train_loss"]) for row in final.results]
    halved, divided_by_three = pytest.approx(0.5**4 / 2), pytest.approx(3.0**-4 / 2)
    assert found == [("proximal", s, divided_by_three) for s in (1, 2)] + [("plain", s, halved) for s in (1, 2)]


def test_unequal_tuning_is_refused():
    with pytest.raises(ValueError, match="different sizes"):
        Contest("unfair", ROOT, [Method("a", tune={"alpha": [1]}), Method("b", tune={"alpha": [1, 2]})])


@pytest.mark.parametrize(
    ("name", "parameters", "smaller"),
    [
        ("cifar_mlp", 3073 * 4000 + 4001 * 1000 + 1001 * 4000 + 4001 * 10, {"constants.width": 40, "alpha": 0.003}),
        ("cifar_convnet", 76 * 16 + 401 * 20 + 501 * 20 + 1281 * 10, {"alpha": 0.01}),
        ("cifar_allcnn", 1_369_738, {"constants": {"width": 4, "dropout": 0.01}, "data.crop": 1}),
    ],
)
def test_a_cifar_spec_has_its_full_size_and_learns_from_generated_files(name, parameters, smaller, tmp_path):
    random, spec = np.random.default_rng(0), ROOT / "specs" / "paper" / f"{name}.yaml"
    for file in [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]:
        labels = random.integers(2, size=(4, 1))
        (tmp_path / file).write_bytes(np.c_[labels, 150 * labels + random.integers(99, size=(4, 3072))].astype("u1"))
    given = {"data.path": str(tmp_path)}
    shapes = mc.load(spec, given).weight_shapes()
    assert sum(leaf.size for own in shapes.values() for leaf in own.values()) == parameters
    run = mc.run(spec, given | smaller | {"train": {"steps": 6, "batch_size": 18}}, tmp_path / "run", report=False)
    assert run.summary["train_loss"] < run.metrics[0]["loss"]
