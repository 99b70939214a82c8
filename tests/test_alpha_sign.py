"""A negative α, from a factor on `program.loss` or from `settings`, raises an error or gives a warning."""

import jax
import numpy as np
import pytest
from reference import assert_close, compiled

import moreau_compile as mc

SPEC = """
    inputs: {x: {shape: [2]}}
    oracle: $oracle
    nodes: [{op: position, rules: {weights: {rule: ibp, damping: 1}}}]
    objective: {op: expr, expr: x**2 / 2, rule: $rule}
"""
WEIGHTS, BATCH = {"position": {"table": np.zeros(2)}}, {"x": np.array([[1.0, -2.0]])}


@pytest.mark.parametrize(("oracle", "rule", "divisor"), [("backprop", "mbp", 4), ("dual", "gbp", 2)])
def test_a_negative_factor_on_the_loss_raises_or_warns_under_jit(oracle, rule, divisor):
    program = compiled(SPEC, oracle=oracle, rule=rule)
    compute_directions = jax.grad(lambda weights, factor: factor * program.loss(weights, BATCH))
    with pytest.raises(mc.SpecError, match=r"negative factor.*negate the objective"):
        compute_directions(WEIGHTS, -0.1)
    jitted = jax.jit(compute_directions)
    with pytest.warns(RuntimeWarning, match="negative factor"):
        assert np.isnan(jitted(WEIGHTS, -0.1)["position"]["table"]).all()
        jax.effects_barrier()
    assert_close(jitted(WEIGHTS, 1.0)["position"]["table"], BATCH["x"][0] / divisor)


def test_an_unscaled_loss_compiles_without_a_host_callback():
    program = compiled(SPEC, oracle="backprop", rule="mbp")
    assert "callback" not in jax.jit(jax.grad(program.loss)).lower(WEIGHTS, BATCH).as_text()


def test_a_negative_factor_with_gbp_on_the_objective_gives_the_directions_of_the_negated_objective():
    program = compiled(SPEC, oracle="backprop", rule="gbp")
    directions = jax.grad(lambda weights: -program.loss(weights, BATCH))(WEIGHTS)
    assert_close(directions["position"]["table"], -BATCH["x"][0] / 2)


def test_settings_out_of_range_are_named():
    program = compiled(SPEC, oracle="backprop", rule="mbp")
    with pytest.raises(mc.SpecError, match=r"'position\.weights\.damping' is -1"):
        program.apply(WEIGHTS, BATCH, settings={"position.weights.damping": -1})
    assert "alpha is negative" in program.diagnose(WEIGHTS, BATCH, settings={"alpha": -1})
