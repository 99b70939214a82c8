"""The calls of a compiled program: their agreement with each other, and what they say when misused."""

import jax
import numpy as np
import optax
import pytest
import reference as ref
from reference import assert_close, compiled, normal, random_weights

import moreau_compile as mc
from moreau_compile.compiler.diagnosis import diagnose
from moreau_compile.compiler.lowering import Arguments

NET = """
    inputs: {x: {shape: [2]}, label: {dtype: int}}
    alpha: $alpha
    rules: {weights: {rule: ibp, damping: $damping}}
    nodes:
      - {name: hidden, op: dense, features: 2, from: x, rate: 0.5}
      - {name: bend, op: relu, rules: {states: {rule: mbp, scale: $scale}}}
      - {name: again, op: dense, features: 2, tie: hidden}
      - {name: fixed, op: dense, features: 3, frozen: true}
    objective: {op: cross_entropy, target: label}
"""
BATCH = normal(0, x=(4, 2)) | {"label": np.array([0, 2, 1, 0])}


@pytest.fixture(scope="module")
def program():
    return compiled(NET, alpha=2, damping=0.3, scale=1)


@pytest.fixture
def weights(program):
    return random_weights(program, scale=1)


def test_init_follows_the_key_and_tied_nodes_hold_no_weights(program):
    first, same, other = (program.init(jax.random.key(seed)) for seed in (0, 0, 1))
    shapes = {"hidden": {"kernel": (2, 2), "bias": (2,)}, "fixed": {"kernel": (2, 3), "bias": (3,)}}
    assert jax.tree.map(np.shape, first) == shapes
    assert (ref.ravel(first) == ref.ravel(same)).all()
    assert (first["hidden"]["kernel"] != other["hidden"]["kernel"]).all()


def test_the_gradient_of_the_loss_is_the_directions_and_a_cotangent_multiplies_alpha(program, weights):
    found = jax.jit(jax.value_and_grad(lambda weights, factor: factor * program.loss(weights, BATCH)))
    assert_close(found(weights, 1.0), program.value_and_directions(weights, BATCH), 1e-12)
    _, tripled = program.value_and_directions(weights, BATCH, settings={"alpha": 6})
    assert_close(found(weights, 3.0)[1], tripled, 1e-12)
    assert not ref.ravel(tripled["fixed"]).any()


def test_the_loss_has_no_derivative_for_the_batch_but_the_objective_has_all(program, weights):
    with pytest.raises(mc.SpecError, match=r"with respect to the batch.*program\.objective"):
        jax.grad(lambda x: program.loss(weights, BATCH | {"x": x}))(BATCH["x"])

    def cost(x):
        hidden = ref.dense(weights["hidden"], x)
        logits = ref.dense(weights["fixed"], ref.dense(weights["hidden"], hidden * (hidden.real > 0)))
        return ref.cross_entropy(logits, BATCH["label"]).sum()

    def along(step):
        return program.objective(weights, BATCH | {"x": BATCH["x"] + step})

    def slope(step):
        return cost(BATCH["x"] + step + 1e-30j).imag * 1e30

    found = jax.jit(jax.value_and_grad(jax.grad(along)))(0.0)
    assert_close(found, (slope(0), (slope(1e-5) - slope(-1e-5)) / 2e-5))


def test_new_settings_need_no_new_compile(program, weights):
    expected = compiled(NET, alpha=5, damping=2, scale=0.1).value_and_directions(weights, BATCH)
    program.apply(weights, BATCH, settings=program.settings)
    with jax.no_tracing():
        settings = program.settings | {"alpha": 5.0, "hidden.weights.damping": 2.0, "bend.states.scale": 0.1}
        found = program.apply(weights, BATCH, settings=settings)
    assert_close(found[:2], expected, 1e-12)


def test_programs_map_over_an_ensemble(program):
    members = [random_weights(program, seed) for seed in range(2)]
    together = jax.jit(jax.vmap(jax.grad(program.loss), (0, None)))(
        jax.tree.map(lambda *w: np.stack(w), *members), BATCH
    )
    assert_close(jax.tree.map(lambda leaf: leaf[1], together), program.value_and_directions(members[1], BATCH)[1])


def test_solve_takes_the_steps_of_a_plain_optax_loop(program, weights):
    expected, optimizer = weights, optax.sgd(1.0)
    for _ in range(3):
        updates, _ = optimizer.update(program.value_and_directions(expected, BATCH)[1], optimizer.init(weights))
        expected = jax.tree.map(lambda weight, update: weight + 0.5 * update, expected, updates)
    solution = program.solve(weights, BATCH, steps=3)
    assert_close((solution.weights, solution.cost), (expected, program.objective(expected, BATCH)))
    assert solution.status == "max_steps"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch": {"x": BATCH["x"], "lable": BATCH["label"]}}, "no 'label'.*'lable'"),
        ({"batch": BATCH | {"x": np.ones((4, 3))}}, r"'x' has shape \(4, 3\).*\(2,\)"),
        ({"batch": BATCH | {"x": np.ones((0, 2))}}, "one or more examples"),
        ({"batch": BATCH | {"x": np.ones((3, 2))}}, "differ in their number of examples"),
        ({"batch": BATCH | {"x": np.ones((4, 2), complex)}}, "'x' holds complex"),
        ({"batch": BATCH | {"label": np.ones(4)}}, "declared int"),
        ({"batch": (BATCH["x"], BATCH["label"])}, "not a mapping"),
        ({"weights": {}}, "'fixed.bias' is missing"),
        ({"mask": np.ones(3, bool)}, "one entry an example"),
        ({"settings": {"alpah": 1.0}}, "did you mean 'alpha'"),
    ],
)
def test_bad_arguments_are_named(program, weights, change, message):
    with pytest.raises(mc.SpecError, match=message):
        program.value_and_directions(**{"weights": weights, "batch": BATCH} | change)


def test_a_short_call_says_what_else_the_graph_needs():
    program = compiled("inputs: {x: {shape: [2]}}\nnodes: [batch_norm, dropout]\nobjective: {op: squared_error}")
    weights = random_weights(program)
    with pytest.raises(mc.SpecError, match=r"'dropout' is random.*key="):
        program.value_and_directions(weights, BATCH)
    with pytest.raises(mc.SpecError, match=r"'batch_norm' needs its running statistics.*buffers="):
        program.forward(weights, BATCH)


def test_float64_without_its_mode_says_how_to_turn_it_on(without_x64):
    with pytest.raises(mc.SpecError, match="jax_enable_x64"):
        compiled(NET, alpha=1, damping=1, scale=1)


@pytest.mark.parametrize("method", ["rules: {states: mbp, weights: ibp}", "oracle: dual", "oracle: direct"])
def test_a_float32_graph_stays_float32_in_64_bit_mode(method):
    spec = f"""
        {method}
        inputs: {{x: {{shape: [2]}}, label: {{dtype: int}}}}
        nodes: [{{op: dense, features: 3, from: x}}, gelu, batch_norm]
        objective: {{op: cross_entropy, target: label, rule: mbp}}
    """
    program = compiled(spec, dtype="float32")
    result = jax.eval_shape(program.apply, jax.tree.map(np.float64, random_weights(program)), BATCH)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result[:3])} == {"float32"}


@pytest.mark.parametrize(
    ("expression", "x", "message"),
    [
        ("log(x)", -1.0, "node 'risky' is the first whose value is not finite"),
        ("sqrt(x)", 0.0, "node 'risky' has a derivative that is not finite"),
        ("x", np.inf, "the input 'x' is not finite"),
    ],
)
def test_the_first_node_that_is_not_finite_is_named_and_never_the_solver(expression, x, message):
    spec = """
        inputs: {x: {shape: [1]}}
        nodes:
          - {op: position}
          - {name: risky, op: expr, expr: $expression}
          - {name: solved, op: expr, expr: sin(x + 1), rules: {states: mbp}}
        objective: {op: squared_error}
    """
    program = compiled(spec, expression=expression)
    weights, batch = {"position": {"table": np.zeros(1)}}, {"x": np.array([[1.0], [x]])}
    assert message in diagnose(program.lowering, Arguments(weights, batch))
