"""The Python builder, and its agreement with specs."""

import jax
import jax.numpy as jnp
import networkx as nx
import pytest
from spec_samples import MLP, SCAN, assert_same_graph

import moreau_compile as mc


def test_the_builder_and_a_spec_give_the_same_graph():
    graph = mc.Graph(name="mlp", constants={"width": 6}, alpha=0.5, states="gbp", weights=mc.IBP(damping=1.0))
    image, label = graph.input("image", shape=(2, 2)), graph.input("label", dtype=int)
    hidden = graph.add(mc.ops.Dense(features=6), graph.add(mc.ops.Flatten(), image), name="hidden")
    logits = graph.add(mc.ops.Dense(features=3), graph.add(mc.ops.Relu(), hidden, states=mc.MBP()), name="logits")
    graph.objective(mc.ops.CrossEntropy(), logits, target=label, reduction="mean")

    assert_same_graph(graph, mc.loads(MLP[: MLP.index("data:")]))
    assert_same_graph(graph, mc.loads(mc.dumps(graph)))
    digraph = graph.to_networkx()
    assert nx.shortest_path(digraph, "image", "objective") == [
        "image",
        "flatten",
        "hidden",
        "relu",
        "logits",
        "objective",
    ]
    assert [digraph.nodes[name]["shape"] for name in ("flatten", "hidden", "logits")] == [(4,), (6,), (3,)]
    assert (digraph.nodes["relu"]["states"], digraph.nodes["hidden"]["weights"]) == (mc.MBP(), mc.IBP(damping=1.0))


def test_shapes_of_a_float64_graph_are_inferred_in_float64(without_x64):
    graph = mc.Graph(dtype="float64")
    name = graph.add(mc.ops.Function(lambda x: jax.jvp(jnp.sin, (x,), (jnp.eye(2)[0],))[1]), graph.input("x", 2))
    assert graph.type_of(name).shape == (2,)
    jax.config.update("jax_enable_x64", True)
    graph.add(mc.ops.Function(lambda x: jax.jvp(jnp.exp, (x,), (jnp.eye(2)[0],))[1]))
    graph.objective(mc.ops.SquaredError())
    assert mc.compile(graph).forward({}, {"x": jnp.zeros((1, 2))})[0].tolist() == pytest.approx([jnp.e, 0])


def test_a_scan_from_the_builder():
    graph = mc.Graph()
    graph.input("real", shape=5, dtype=bool)
    graph.input("y", shape=3)
    dense = graph.add(mc.ops.Dense(features=2), graph.input("series", shape=(5, 2), mask="real"))
    body = [
        mc.Node(mc.ops.Concat(), inputs=["carry", dense]),
        mc.ops.Dense(features=3, init="orthogonal"),
        mc.ops.Tanh(),
    ]
    graph.add(mc.Scan(body=body, along=dense, carry_shape=3), name="loop")
    graph.objective(mc.ops.SquaredError(), target="y")
    graph.objective(mc.ops.Expr(expr="sum(kernel**2)"), "dense.kernel", name="decay", coefficient=1 / 500)

    assert_same_graph(graph, mc.loads(SCAN[: SCAN.index("optimizer:")]))
    assert_same_graph(graph, mc.loads(mc.dumps(graph)))
    assert graph.weight_shapes()["loop"]["dense_2"]["kernel"].shape == (5, 3)


def test_a_refused_call_leaves_the_graph_usable():
    graph = mc.Graph()
    x = graph.input("x", shape=3)
    for call, message in [
        (lambda: graph.add(mc.ops.Reshape(shape=2), x, name="a"), r"'x' of shape \(3,\)"),
        (lambda: graph.add(mc.ops.Relu(), "z", name="a"), "nothing is named 'z'"),
        (lambda: graph.add(mc.ops.Relu(), x, name="a", frozen=True), "no weights"),
        (lambda: graph.add(mc.ops.Relu(), x, name="x"), "used twice"),
        (lambda: graph.add(mc.ops.Relu(), x, name="a.b"), "cannot be a name"),
        (lambda: mc.ops.Dense(features=0), "out of range"),
        (graph.check, "needs a node and an objective"),
    ]:
        with pytest.raises(mc.SpecError, match=message):
            call()
    assert graph.add(mc.ops.Relu(), name="a") == "a"
    assert list(graph.to_networkx().edges) == [("x", "a")]


def test_tied_nodes_hold_no_weights_and_must_fit():
    graph = mc.Graph()
    graph.input("x", shape=3)
    first = graph.add(mc.ops.Dense(features=3))
    graph.add(mc.ops.Dense(features=3), tie=first)
    assert list(graph.weight_shapes()) == [first]
    with pytest.raises(mc.SpecError, match=r"\(3, 2\).*\(3, 3\)"):
        graph.add(mc.ops.Dense(features=2), tie=first)
    with pytest.raises(mc.SpecError, match="weights rules differ"):
        graph.add(mc.ops.Dense(features=3), tie=first, weights="ibp")


def test_dumps_refuses_code():
    graph = mc.Graph()
    graph.add(mc.ops.Function(jnp.sin), graph.input("x", shape=3), name="wave")
    with pytest.raises(mc.SpecError, match=r"'wave'.*holds code"):
        mc.dumps(graph)
