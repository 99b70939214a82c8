"""`Function` nodes: plain functions and the modules of Flax and Equinox, each computing tanh(x·kernel + bias)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from flax import linen, nnx
from reference import IBP, MBP, assert_close, normal, random_weights

import moreau_compile as mc

START = {"kernel": np.ones((3, 2)), "bias": np.zeros(2)}


def layer(weights, x):
    return jnp.tanh(x @ weights["kernel"] + weights["bias"])


def sized(key, x):
    return {"kernel": jax.random.normal(key, (len(x), 2)), "bias": jnp.zeros(2)}


def from_nnx(own):
    return {name: next(leaf for path, leaf in own.items() if name in path) for name in START}


# How to make the op, and how to find the kernel and the bias among its weights.
FORMS = {
    "weights": (lambda: mc.ops.Function(layer, START), dict),
    "init of a key": (lambda: mc.ops.Function(layer, lambda key: START), dict),
    "init of the inputs": (lambda: mc.ops.Function(layer, sized), dict),
    "linen": (
        lambda: mc.ops.Function(linen.Sequential([linen.Dense(2), jnp.tanh])),
        lambda own: own["params"]["layers_0"],
    ),
    "nnx": (lambda: mc.ops.Function(nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.tanh)), from_nnx),
    "equinox": (
        lambda: mc.ops.Function(
            eqx.nn.Sequential([eqx.nn.Linear(3, 2, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)])
        ),
        lambda own: {"kernel": own["layers.0.weight"].T, "bias": own["layers.0.bias"]},
    ),
}


def program_of(op, **rules):
    graph = mc.Graph(dtype="float64", alpha=0.3)
    graph.add(mc.ops.Position(), graph.input("x", 3), name="shift")
    graph.objective(mc.ops.SquaredError(), graph.add(op, name="own", **rules))
    return mc.compile(graph)


@pytest.mark.parametrize("form", FORMS)
def test_a_function_gets_every_rule(form):
    make, parts = FORMS[form]
    program = program_of(make(), states=MBP, weights=IBP)
    weights, batch = random_weights(program), normal(0, x=(2, 3))
    tape = ref.Tape(weights | {"own": parts(weights["own"])}, 0.3)
    for x in batch["x"]:
        shifted = tape.node(ref.shifted, x, owner="shift")
        tape.term(ref.squared_error, tape.node(ref.dense_tanh, shifted, owner="own", states=MBP, weights=IBP))
    loss, directions = program.value_and_directions(weights, batch)
    assert_close((loss, directions | {"own": parts(directions["own"])}), tape.finish(1 / 2))


def test_a_module_starts_from_its_own_weights():
    module = eqx.nn.Linear(3, 2, key=jax.random.key(1))
    weights = program_of(mc.ops.Function(module)).init(jax.random.key(0))["own"]
    assert_close(weights, {"weight": module.weight, "bias": module.bias}, 0)


def test_a_function_without_weights_may_be_a_node_or_an_objective():
    graph = mc.Graph(dtype="float64")
    x, y = graph.input("x", 3), graph.input("y", 3)
    product = graph.add(mc.ops.Function(jnp.multiply), graph.add(mc.ops.Position(), x), y)
    graph.objective(mc.ops.Function(lambda value: jnp.sum(value**2) / 2), product, rule=MBP)
    batch = normal(0, x=(1, 3), y=(1, 3))
    _, directions = mc.compile(graph).value_and_directions({"position": {"table": np.zeros(3)}}, batch)
    assert_close(directions["position"]["table"], (batch["x"] * batch["y"] ** 2 / 2)[0])


def test_a_random_function_has_a_key_while_training_and_none_in_evaluation():
    def noisy(x, key):
        return x if key is None else x + jax.random.normal(key, x.shape)

    program = program_of(mc.ops.Function(noisy, random=True))
    weights, batch = {"shift": {"table": np.zeros(3)}}, {"x": np.zeros((400, 3))}
    assert not program.forward(weights, batch).any()
    assert program.objective(weights, batch, key=jax.random.key(0)) == pytest.approx(1.5, rel=0.15)


def test_the_statistics_of_an_nnx_module_in_evaluation_mode_are_not_weights():
    module = nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    module.eval()
    assert sorted(name.split(".")[2] for name in random_weights(program_of(mc.ops.Function(module)))["own"]) == [
        "bias",
        "scale",
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linen.BatchNorm(use_running_average=True), "keeps batch statistics.*batch_norm node"),
        (lambda: nnx.BatchNorm(3, rngs=nnx.Rngs(0)), "keeps batch statistics.*batch_norm node"),
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "random.*dropout node"),
        (lambda: linen.Dropout(0.5, deterministic=False), "random.*dropout node"),
        (lambda: eqx.nn.Dropout(0.5), "random.*dropout node"),
        (lambda: eqx.nn.Linear(5, 2, key=jax.random.key(0)), r"node 'own'.*'shift' of shape \(3,\)"),
        (lambda: lambda x: (x, x), "return one array"),
    ],
    ids=["linen statistics", "nnx statistics", "nnx dropout", "linen dropout", "equinox dropout", "shape", "pair"],
)
def test_what_cannot_be_a_node_is_refused_with_the_reason(make, message):
    with pytest.raises(mc.SpecError, match=message):
        program_of(mc.ops.Function(make()))


class RandomFeatures(linen.Module):
    @linen.compact
    def __call__(self, x):
        matrix = self.variable("constants", "matrix", lambda: jax.random.normal(self.make_rng("params"), (3, 3)))
        order = self.variable("indices", "order", lambda: jnp.array([2, 0, 1]))
        return linen.Dense(2)(x[order.value] @ matrix.value)


@pytest.mark.parametrize("has_variables", [False, True])
def test_only_the_params_collection_of_a_linen_module_is_trained(has_variables):
    module, batch = RandomFeatures(), normal(0, x=(2, 3))
    variables = module.init(jax.random.key(int(has_variables)), jnp.zeros(3))
    program = program_of(mc.ops.Function(module.apply, variables) if has_variables else mc.ops.Function(module))
    weights = random_weights(program)
    assert list(weights["own"]) == ["params"]
    dense, shifted = weights["own"]["params"]["Dense_0"], batch["x"] + weights["shift"]["table"]
    features = shifted[:, [2, 0, 1]] @ variables["constants"]["matrix"]
    expected = features @ dense["kernel"] + dense["bias"]
    assert_close(program.forward(weights, batch), expected)
    directions = program.value_and_directions(weights, batch)[1]["own"]["params"]["Dense_0"]
    assert_close(directions["kernel"], 0.3 * features.T @ expected / 2)


@pytest.mark.parametrize("shared", ["parameter", "module"])
def test_a_shared_nnx_parameter_is_one_weight(shared):
    first, second = (nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(seed)) for seed in range(2))
    second.kernel = first.kernel
    program = program_of(mc.ops.Function(nnx.Sequential(first, second if shared == "parameter" else first)))
    weights, batch = random_weights(program), normal(0, x=(2, 3))
    ((name, kernel),), shifted = weights["own"].items(), batch["x"] + weights["shift"]["table"]
    expected = jax.grad(lambda kernel: 0.3 * jnp.sum((shifted @ kernel @ kernel) ** 2) / 4)(kernel)
    assert_close(program.value_and_directions(weights, batch)[1]["own"], {name: expected})


def test_an_nnx_parameter_in_two_nodes_requires_a_tie():
    def initialize(**options):
        graph, op = mc.Graph(), mc.ops.Function(nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
        graph.add(op, graph.input("x", 3), name="first")
        graph.objective(mc.ops.SquaredError(), graph.add(op, name="second", **options))
        return jax.eval_shape(mc.compile(graph).init, jax.random.key(0))

    assert list(initialize(tie="first")) == ["first"]
    with pytest.raises(mc.SpecError, match=r"'first' and 'second' share.*tie='first'"):
        initialize()


def test_equinox_dropout_is_random_in_training_and_the_identity_in_evaluation():
    program = program_of(mc.ops.Function(eqx.nn.Sequential([eqx.nn.Dropout(0.5)]), random=True))
    weights, batch = {"shift": {"table": np.zeros(3)}}, {"x": np.ones((400, 3))}
    assert_close(program.forward(weights, batch), batch["x"], 0)
    assert program.objective(weights, batch, key=jax.random.key(0)) == pytest.approx(3, rel=0.1)


def test_load_run_rejects_a_graph_that_ignores_saved_weights(tmp_path):
    def build_graph(weights):
        graph = mc.Graph(dtype="float64")
        graph.objective(mc.ops.SquaredError(), graph.add(mc.ops.Function(lambda own: own["used"], weights), name="own"))
        return graph

    mc.run(build_graph({"used": 1.0, "extra": 2.0}), {"train.steps": 1}, tmp_path / "run", report=False)
    with pytest.raises(mc.SpecError, match=r"has 'own\.extra', which this graph does not have"):
        mc.load_run(tmp_path / "run", build_graph({"used": 1.0}))
