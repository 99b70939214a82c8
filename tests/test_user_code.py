"""A plugin or a Python function can change while the spec stays the same, and resuming must notice."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moreau_compile as mc
from moreau_compile.plugins import load_plugin
from moreau_compile.runs import sweep_results
from moreau_compile.runs.owned_files import OwnedFiles
from moreau_compile.training.trainer import Trainer

PLUGIN = """
import jax
import moreau_compile as mc

@mc.register("changing_stretch")
class Stretch(mc.Op):
    def forward(self, weights, inputs, context):
        return {op} * inputs[0]

@mc.register("changing_rule")
class Scaled(mc.Rule):
    def solve(self, block):
        return jax.tree.map(lambda part: {rule} * part, block.gradient()), None
"""
SPEC = """
dtype: float64
nodes:
  - {name: point, op: expr, expr: w, weights: {w: {init: 1}}}
  - {op: changing_stretch, rules: {states: changing_rule}}
objective: {op: expr, expr: x**2 / 2}
optimizer: {learning_rate: 0.1}
train: {steps: 3}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sweep_results, "_save_pictures", lambda *_: None)
    known = dict(mc.Op.registry), dict(mc.Rule.registry)
    yield
    for registry, before in zip((mc.Op.registry, mc.Rule.registry), known, strict=True):
        for name in registry.keys() - before.keys():
            del registry[name]


def with_plugin(op, rule, comment=""):
    Path("own.py").write_text(comment + PLUGIN.format(op=op, rule=rule))
    load_plugin("own.py")
    return mc.loads(SPEC)


def test_a_sweep_redoes_the_runs_of_a_changed_plugin_and_no_others():
    for op, rule, comment, cells in [(1, 1, "", 1), (1, 1, "# a remark", 1), (2, 1, "", 2), (2, 0.5, "", 3)]:
        sweep = mc.sweep(with_plugin(op, rule, comment), out="out", resume=True)
        assert sweep.results[0]["train_loss"] == pytest.approx((op * (1 - 0.1 * rule * op**2) ** 3) ** 2 / 2)
        assert len(list(Path("out/cells").iterdir())) == cells


def test_a_run_refuses_a_changed_plugin_but_outlives_an_upgrade():
    mc.run(with_plugin(1, 1), out="out", report=False)
    with pytest.raises(mc.SpecError, match="because a plugin or a Python function changed"):
        mc.run(with_plugin(2, 1), {"train.steps": 5}, "out", resume=True, report=False)
    owned_files = OwnedFiles(Path("out"), ())
    owned_files.entries |= {"code": "0", "toolchain": "older"}
    owned_files.save_manifest()
    run = mc.run(with_plugin(1, 1), {"train.steps": 5}, "out", resume=True, report=False)
    assert run.weights["point"]["w"] == pytest.approx(0.9**5)


def test_the_digest_is_the_same_in_another_process():
    here = Trainer(with_plugin(2, 1), None).code
    script = f"import own, moreau_compile.training.trainer as t; print(t.Trainer(own.mc.loads({SPEC!r}), None).code)"
    environment = os.environ | {"JAX_ENABLE_X64": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == here


def reading(table):
    """The table is read inside a function of its own, and beside a key."""
    key, total = jax.random.key(0), jax.jit(lambda x: (x + table).sum())
    return lambda weights, x: weights * total(x) * jax.random.uniform(key)


def graph_of(function, first=1.0, alpha=1):
    graph = mc.Graph(alpha=alpha)
    graph.input("x", shape=1), graph.input("y")
    graph.add(mc.ops.Function(function, jnp.full(1, first)), name="own")
    graph.objective(mc.ops.SquaredError(), target="y")
    return graph


DATA = {"x": np.array([[1.0], [3.0]]), "y": np.zeros(2)}
TABLE = np.linspace(-1, 1, 5001) / 1e3
SHORT = {"train.steps": 1, "optimizer.learning_rate": 1e-9}


def test_a_function_is_known_by_the_values_that_it_closes_over_and_a_run_by_its_preprocessing():
    mc.run(graph_of(reading(TABLE)), SHORT, "out", data=DATA, report=False)
    changed = np.where(np.arange(len(TABLE)) == 2000, 0, TABLE)
    for table, changes, message in [(changed, {}, "function"), (TABLE, {"data.standardize": True}, "preprocessing")]:
        with pytest.raises(mc.SpecError, match=f"{message} changed"):
            mc.run(graph_of(reading(table)), SHORT | changes, "out", resume=True, data=DATA, report=False)


def test_a_sweep_tells_graphs_with_one_function_apart_by_their_first_weights_and_their_alpha():
    def losses(alpha):
        graphs = [graph_of(jnp.multiply, first, alpha) for first in (1.0, 2.0)]
        changes = SHORT | {"optimizer.learning_rate": 0.1}
        return [row["train_loss"] for row in mc.sweep(graphs, {}, 1, changes, "out", True, DATA).results]

    # The mean of x² is 5.
    for alpha in (1, 0.5):
        assert losses(alpha) == pytest.approx([2.5 * (first * (1 - 0.5 * alpha)) ** 2 for first in (1, 2)], rel=1e-5)
