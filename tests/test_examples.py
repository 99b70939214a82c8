"""The scripts in examples/ run as users run them, and do what they say."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import assert_close
from sklearn.linear_model import Lasso
from test_plugins import forgotten_afterwards  # noqa: F401

import moreau_compile as mc

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def example(request, tmp_path, monkeypatch, without_x64):
    """The variables that the script named in the test's name ends with."""
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(str(EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"), run_name="__main__")


def test_every_example_is_tested():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


def test_optax_loop(example):
    assert example["accuracy"] >= 0.96


def test_graph_in_python(example):
    between = np.linspace(-1.9, 1.9, 100)[:, None]
    fitted = example["program"].forward(example["solution"].weights, {"x": between})
    np.testing.assert_allclose(fitted, between + np.sin(3 * between), atol=0.1)


def test_moreau_gradient(example):
    peer = Lasso(example["PENALTY"], fit_intercept=False, tol=1e-12).fit(example["design"], example["measured"])
    np.testing.assert_allclose(example["proximal"], peer.coef_, atol=1e-4)
    assert example["lasso"](example["plain"]) > 1e6


def test_equinox_module(example):
    assert example["accuracy"] >= 0.97
    moved = example["weights"]["features"]["layers.0.weight"] - example["module"].layers[0].weight
    assert np.abs(moved).max() > 0.1


def test_receding_horizon(example):
    theta, omega, torque = np.transpose(example["history"])
    assert np.abs(torque).max() == 8
    assert np.abs(theta[60:70] - np.pi).max() < 0.01 < 0.1 < np.abs(theta[70:] - np.pi).max()
    assert abs(theta[-1] - np.pi) < 0.01 and abs(omega[-1]) < 0.01


def test_new_rule(example):
    assert example["run"].summary["test_accuracy"] >= 0.96
    assert len((EXAMPLES / "new_rule.py").read_text(encoding="utf-8").splitlines()) < 30
    block = mc.Block(lambda z: z**3, jax.numpy.array(1.0), jax.numpy.array(0.2))
    assert_close(example["Extragradient"](reach=0.5).solve(block)[0], 0.2 * 3 * (1 - 0.5 * 0.6) ** 2, 1e-6)
