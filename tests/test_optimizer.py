"""The optimizer section, against optax used directly."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import moreau_compile as mc
from moreau_compile import SpecError
from moreau_compile.training.muon import find_hidden_kernels
from moreau_compile.training.optimizer import Optimizer, list_optimizers
from moreau_compile.training.schedule import Schedule

STEPS = 6
LINEAR = {"schedule": "linear", "start": "0.1", "end": "0.01"}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({}, optax.sgd(1.0)),
        ({"learning_rate": "1e-3", "momentum": "0.9", "nesterov": "yes"}, optax.sgd(1e-3, 0.9, nesterov=True)),
        ({"name": "Adam", "learning_rate": "1/500", "b2": "0.99"}, optax.adam(1 / 500, b2=0.99)),
        ({"name": "adamw", "learning_rate": 0.1, "weight_decay": 0.5}, optax.adamw(0.1, weight_decay=0.5)),
        ({"name": "rmsprop", "learning_rate": LINEAR}, optax.rmsprop(optax.linear_schedule(0.1, 0.01, STEPS))),
        (
            {"learning_rate": 0.1, "clip_norm": 0.5, "weight_decay": 0.2},
            optax.chain(optax.clip_by_global_norm(0.5), optax.add_decayed_weights(0.2), optax.sgd(0.1)),
        ),
    ],
)
def test_updates_are_those_of_optax(entry, expected):
    optimizer, random = Optimizer.read(entry), np.random.default_rng(0)
    weights = jnp.asarray(random.normal(size=(3, 2)))
    own, theirs = optimizer.at_step(optimizer.numbers, 0, STEPS, "float64").init(weights), expected.init(weights)
    for step in range(STEPS):
        direction = jnp.asarray(random.normal(size=(3, 2)))
        update, own = optimizer.at_step(optimizer.numbers, step, STEPS, "float64").update(direction, own, weights)
        wanted, theirs = expected.update(direction, theirs, weights)
        np.testing.assert_allclose(update, wanted, rtol=1e-6)
    assert Optimizer.read(optimizer.written()).numbers == optimizer.numbers


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"schedule": "cosine", "start": 2, "end": 0.5}, optax.cosine_decay_schedule(2, 8, alpha=0.25)),
        ({"schedule": "exponential", "start": 2, "end": 0.02}, optax.exponential_decay(2, 8, 0.01)),
        ({"schedule": "step", "start": 2, "end": 0.02}, lambda step: [2, 2, 2, 2, 0.2, 0.2, 0.02, 0.02][step]),
        ({"schedule": "linear", "start": 4, "warmup": 3}, lambda step: [1, 2, 3, 4, 3.2, 2.4, 1.6, 0.8][step]),
    ],
)
def test_schedules_span_the_run(entry, expected):
    schedule = Schedule.read(entry)
    rates = schedule.rate(schedule.numbers, jnp.arange(8), 8)
    np.testing.assert_allclose(rates, [expected(step) for step in range(8)], rtol=1e-6)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("lbfgs", "needs a line search"),
        ("rmsporp", "did you mean 'rmsprop'"),
        ("adam", "no default learning_rate"),
        ({"learnig_rate": 1}, "did you mean 'learning_rate'"),
        ({"learning_rate": -1}, "at least 0"),
        ({"learning_rate": "nan"}, "out of range"),
        ({"momentum": 1.5}, "less than 1"),
        ({"nesterov": "maybe"}, "unknown value"),
        ({"learning_rate": {"schedule": "exponential", "start": 1}}, "`end` above 0"),
    ],
)
def test_refusals(entry, message):
    with pytest.raises(SpecError, match=message):
        Optimizer.read(entry)


VALLEY = """
    nodes: [{name: c, op: expr, expr: c, weights: {c: {shape: [2], init: 1}}}]
    objective: {op: expr, expr: "x[0]**2 + 10 * x[1]**2"}
    alpha: auto
"""


def test_momentum_does_not_stall_an_automatic_alpha():
    program = mc.compile(mc.loads(VALLEY, {"optimizer": {"name": "sgd", "momentum": 0.9}}))
    assert program.solve(program.init(jax.random.key(0)), steps=300).cost < 1e-8


@pytest.mark.parametrize("optimizer", [{"name": "adam", "learning_rate": 0.3}, {"weight_decay": 0.1}])
def test_an_automatic_alpha_is_refused_where_it_would_not_set_the_step(optimizer):
    program = mc.compile(mc.loads(VALLEY, {"optimizer": optimizer}))
    with pytest.raises(SpecError, match="does not shrink too"):
        program.solve(program.init(jax.random.key(0)))


def compute_updates(entry, weights, direction, step_count=1):
    optimizer = Optimizer.read(entry)
    state = optimizer.at_step(optimizer.numbers, 0, step_count, weights.dtype).init(weights)
    for step in range(step_count):
        transformation = optimizer.at_step(optimizer.numbers, step, step_count, weights.dtype)
        update, state = transformation.update(direction, state, weights)
    return update


@pytest.mark.parametrize("magnitude", [1e-30, 0.1, 1e20, 1e38])
def test_clip_norm_handles_any_finite_magnitude(magnitude):
    direction = np.float32(magnitude) * np.array([3, -2, 1], np.float32)
    update = compute_updates({"clip_norm": 1}, jnp.zeros(3, "float32"), direction)
    exact = direction.astype(float)
    np.testing.assert_allclose(update, -exact / max(1, np.linalg.norm(exact)), rtol=1e-6)


def test_overflow_of_second_moment_is_reported_as_divergence(tmp_path):
    graph = mc.loads(VALLEY, {"alpha": 1e20, "optimizer": {"name": "adam", "learning_rate": 0.1}, "train.steps": 2})
    with pytest.raises(mc.RunError, match=r"step 1: .*optimizer's state"):
        mc.run(graph, out=tmp_path, report=False)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"name": "adafactor", "weight_decay": 1e-4}, optax.adafactor(0.01, weight_decay_rate=1e-4)),
        ({"name": "nadam"}, optax.nadam(0.01)),
        ({"name": "nadamw", "weight_decay": 0.1}, optax.nadamw(0.01, weight_decay=0.1)),
    ],
)
def test_first_update_matches_optax(entry, expected):
    weights, direction = jnp.array([1.0, -2.0]), jnp.array([0.0, 0.5])
    actual = compute_updates(entry | {"learning_rate": 0.01}, weights, direction)
    np.testing.assert_allclose(actual, expected.update(direction, expected.init(weights), weights)[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("schedule_free_adamw", "evaluates another"),
        ("sophia", "Hessian"),
        ("momo", "objective's value"),
        ({"name": "prodigy", "betas": [0.9, 1.5]}, "less than 1"),
        ({"name": "muon", "learning_rate": 1, "adam_b2": 1}, "less than 1"),
        ({"name": "adam", "learning_rate": 1, "eps_root": -1}, "at least 0"),
        ({"name": "adafactor", "learning_rate": 1, "weight_decay": 1, "weight_decay_rate": 1}, "one setting"),
    ],
)
def test_unsupported_settings_are_refused_with_reason(entry, message):
    with pytest.raises(SpecError, match=message):
        Optimizer.read(entry)


def test_every_offered_optimizer_is_accepted():
    assert {"nadam", "muon", "adamw"} <= list_optimizers().keys()
    for name in list_optimizers():
        required = {"key": 0} if name == "noisy_sgd" else {}
        assert Optimizer.read({"name": name, "learning_rate": 0.1} | required).name == name


@pytest.mark.parametrize("learning_rate", [LINEAR, {"schedule": "constant", "start": 1, "warmup": 5}])
def test_rprop_refuses_schedule(learning_rate, tmp_path):
    graph = mc.loads(VALLEY, {"alpha": 1, "optimizer": {"name": "rprop", "learning_rate": learning_rate}})
    with pytest.raises(SpecError, match="ignore a schedule"):
        mc.run(graph, out=tmp_path)


def test_records_hold_learning_rate(tmp_path):
    graph = mc.loads(VALLEY, {"alpha": 0.1, "optimizer.learning_rate": LINEAR, "train.steps": STEPS})
    rates = [record["learning_rate"] for record in mc.run(graph, out=tmp_path, report=False).metrics]
    np.testing.assert_allclose(rates, np.linspace(0.1, 0.01, STEPS + 1)[:-1])


MUON_MODELS = {
    "convolution": (
        """
        inputs: {x: {shape: [4, 4, 2]}, y: {dtype: int}}
        nodes:
          - {name: filters, op: conv, features: 3, kernel_size: 3}
          - flatten
          - {name: hidden, op: dense, features: 5}
          - {name: head, op: dense, features: 2}
          - layer_norm
        objective: {op: cross_entropy, target: y}
        """,
        {"filters.kernel": ((0, 1, 2), 3), "hidden.kernel": ((0,), 1)},
    ),
    "stacked": (
        """
        inputs: {x: {shape: [3], dtype: int}, y: {dtype: int}}
        nodes:
          - {name: embed, op: embedding, vocabulary: 7, features: 4}
          - {name: stack, op: scan, length: 2, shared: false, body: [{name: layer, op: dense, features: 4}]}
          - {name: cell, op: gru, features: 4}
          - {name: head, op: dense, features: 2}
        objective: {op: cross_entropy, target: y}
        """,
        {"stack.layer.kernel": ((1,), 2), "cell.kernel": ((0,), 1), "cell.input_kernel": ((0,), 1)},
    ),
}


@pytest.mark.parametrize("name", MUON_MODELS)
def test_muon_takes_only_hidden_kernels(name):
    text, expected = MUON_MODELS[name]
    lowering = mc.compile(mc.loads(text)).lowering
    axes = find_hidden_kernels(lowering.layout, lowering.layout.by_owner(lowering.shapes))
    actual = {f"{key}.{weight}": tuple(value) for key in axes for weight, value in axes[key].items() if value}
    assert actual == expected


def test_muon_run_matches_optax_with_scheduled_adam_rate(tmp_path):
    section = {"name": "muon", "learning_rate": LINEAR, "adam_learning_rate": 0.01}
    graph = mc.loads(MUON_MODELS["convolution"][0], {"dtype": "float64", "optimizer": section, "train.steps": 3})
    data = {"x": np.random.default_rng(0).normal(size=(4, 4, 4, 2)), "y": np.array([0, 1, 1, 0])}
    program = mc.compile(graph)
    weights = program.init(jax.random.key(0))
    axes = jax.tree.map(lambda _: None, weights)
    axes["filters"]["kernel"] = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    axes["hidden"]["kernel"] = optax.contrib.MuonDimensionNumbers()
    optimizer = optax.contrib.muon(
        optax.linear_schedule(0.1, 0.01, 3),
        adam_learning_rate=optax.linear_schedule(0.01, 0.001, 3),
        muon_weight_dimension_numbers=axes,
    )

    def take_step(carry, _):
        updates, state = optimizer.update(jax.grad(program.objective)(carry[0], data), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    expected = jax.lax.scan(take_step, (weights, optimizer.init(weights)), length=3)[0][0]
    actual = mc.run(graph, out=tmp_path, data=data, report=False).weights
    jax.tree.map(lambda left, right: np.testing.assert_allclose(left, right, atol=1e-6), actual, expected)
