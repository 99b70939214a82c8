"""Every spec in specs/ runs, and its loss falls."""

from pathlib import Path

import numpy as np
import pytest
from test_data import idx_bytes

import moreau_compile as mc

SPECS = Path(__file__).parent.parent / "specs"
FEW_DIGITS = {"data.limit": 16, "data.test": 0, "train.batch_size": 16, "train.steps": 60}
SHORTENED = {
    "allcnn": FEW_DIGITS,
    "convnet": FEW_DIGITS,
    "pendulum": {},
    "resnet": FEW_DIGITS,
    "rnn": {"train.steps": 300, "data.examples": 1000, "data.test": 0},
    "transformer": {"train.steps": 20, "data.limit": 32, "data.test": 0},
}
SOLVED_IN_TEST_CONTROL = ("cartpole", "lotka_volterra")


def run(name, folder, overrides):
    return mc.run(SPECS / f"{name}.yaml", overrides | {"train.log_every": 1}, folder / "run", report=False)


def test_every_spec_is_tested():
    assert {path.stem for path in SPECS.glob("*.yaml")} == {
        *SHORTENED,
        *SOLVED_IN_TEST_CONTROL,
        "digits",
        "fashion_mlp",
    }


@pytest.mark.parametrize("name", SHORTENED)
def test_the_loss_falls(name, tmp_path, request):
    if name != "pendulum":
        request.getfixturevalue("without_x64")
    losses = [record["loss"] for record in run(name, tmp_path, SHORTENED[name]).metrics if "loss" in record]
    assert losses[-1] < losses[0] / 2


def test_digits_are_classified_well(tmp_path, without_x64):
    assert run("digits", tmp_path, {}).summary["test_accuracy"] >= 0.96


def test_the_fashion_spec_learns_from_any_idx_folder(tmp_path, without_x64):
    generator = np.random.default_rng(0)
    patterns = generator.integers(0, 128, (10, 28, 28))
    for stem, rows in (("train", 1000), ("t10k", 100)):
        labels = np.arange(rows) % 10
        images = patterns[labels] + generator.integers(0, 128, (rows, 28, 28))
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            (tmp_path / f"{stem}-{name}-ubyte").write_bytes(idx_bytes(array.astype(np.uint8)))
    summary = run("fashion_mlp", tmp_path, {"data.path": str(tmp_path), "train.steps": 12}).summary
    assert summary["test_accuracy"] >= 0.9
