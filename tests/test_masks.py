"""A padded sequence gives the same results as the sequence without its padding."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from padded_graphs import FEATURES, RULES, compare_padded_graph
from reference import assert_close, compiled, normal, random_weights
from scipy import special

import moreau_compile as mc
from moreau_compile.data.input_specs import build_input_specs
from moreau_compile.loading import load_saved
from moreau_compile.masks.axes import list_sources

SPEC = """
    inputs: {s: $input, m: {shape: [$length], dtype: bool}, y: $target}
    rules: $rules
    nodes: $nodes
    objective: $term
"""
X = normal(0, x=(4, 3))["x"]
SUM = {"op": "expr", "expr": "sum(x)"}


def compile_graph(nodes, length=8, tail=(3,), term="squared_error", target=(), rules=None, is_masked=True):
    declaration = {"shape": [length, *tail]} | ({"mask": "m"} if is_masked else {})
    target = target if isinstance(target, dict) else {"shape": list(target)}
    return compiled(SPEC, input=declaration, length=length, nodes=nodes, term=term, target=target, rules=rules or {})


def pad_batch(length, start=0, **sequences):
    """Return a batch of one example, whose sequences begin at `start` and have NaN in their padding."""
    count = len(next(iter(sequences.values())))
    widths = (start, length - count - start)
    batch = {
        name: np.pad(values, [widths] + [(0, 0)] * (values.ndim - 1), constant_values=np.nan)[None]
        for name, values in sequences.items()
    }
    return batch | {"m": np.pad(np.ones(count, bool), widths)[None]}


def expr(text, **settings):
    return {"op": "expr", "expr": text, **settings}


@pytest.mark.parametrize(
    ("seed", "rules", "node_count", "padded_lengths"),
    [(0, 0, 5, (FEATURES, 8)), (1, 0, 5, (FEATURES, 11)), (2, 2, 2, (FEATURES,)), (3, 3, 2, (8,))],
)
def test_random_graph_is_independent_of_its_padding(seed, rules, node_count, padded_lengths):
    compare_padded_graph(seed, node_count, padded_lengths, RULES[rules])


@pytest.mark.parametrize("length", [8, 64])
def test_attention_pooling(length):
    nodes = [{"op": "dense", "features": 1}, "flatten", {"op": "softmax", "name": "a"}]
    program = compile_graph([*nodes, expr("a @ s", **{"from": ["a", "s"]})], length, term=SUM)
    weights = random_weights(program)
    expected = (special.softmax(X @ weights["dense"]["kernel"][:, 0]) @ X).sum()
    assert program.objective(weights, pad_batch(length, s=X)) == pytest.approx(expected)


def test_flattened_recurrent_outputs_mask_their_target():
    nodes = [{"op": "gru", "features": 2, "output": "all"}, {"op": "dense", "features": 1}, "flatten"]
    term, y = {"op": "squared_error", "target": "y"}, np.arange(4.0)
    unpadded = compile_graph(nodes, 4, term=term, target=[4], is_masked=False)
    weights = random_weights(unpadded)
    actual = compile_graph(nodes, 64, term=term, target=[64]).objective(weights, pad_batch(64, s=X, y=y))
    assert actual == pytest.approx(unpadded.objective(weights, {"s": X[None], "y": y[None]}))


def test_expressions_match_numpy_where_features_and_positions_are_as_many():
    x = np.abs(normal(1, x=(3, 5))["x"])
    cases = {
        "sum(sum(x**2 + 1, 1))": (x**2 + 1).sum(),
        "transpose(x) @ x": x.T @ x,
        "sum(softmax(x @ transpose(x)) @ x, 0)": (special.softmax(x @ x.T, -1) @ x).sum(0),
        "mean(x[1:] - x[:-1], 0) + mean(diff(x)**2)": np.diff(x, axis=0).mean(0) + (np.diff(x, axis=0) ** 2).mean(),
        "sum(x[::-1] * cumsum(x + 1))": (x[::-1] * np.cumsum(x + 1, 0)).sum(),
        "x[-1] + x[1, 2] + x[4]": x[-1] + x[1, 2],
        "max(-x) + min(x) + norm(x + 1)": -x.min() + x.min() + np.linalg.norm(x + 1),
        "logsumexp(transpose(x)) + mean(log(x))": special.logsumexp(x, 0) + np.log(x).mean(),
        "mean(concat(x[:, 0], 1, x[::2, 1]))": np.mean([*x[:, 0], 1, *x[::2, 1]]),
    }
    nodes = [expr(text, name=f"n{index}", **{"from": "s"}) for index, text in enumerate(cases)]
    nodes += [{"op": "flatten", "name": f"f{index}", "from": f"n{index}"} for index in range(len(cases))]
    program = compile_graph([*nodes, {"op": "concat", "from": [f"f{index}" for index in range(len(cases))]}], 5, [5])
    expected = np.concatenate([np.ravel(value) for value in cases.values()])
    assert_close(program.forward({}, pad_batch(5, start=1, s=x))[0], expected)


@pytest.mark.parametrize(("start", "first"), [(0, 0), (4, 4)], ids=["right_padding", "left_padding"])
def test_slice_keeps_the_padding_on_its_side(start, first):
    output = compile_graph([{"op": "slice", "axis": 0, "start": 1}]).forward({}, pad_batch(8, start, s=X))[0]
    np.testing.assert_array_equal(output, np.pad(X[1:], [(first, 4 - first), (0, 0)]))


@pytest.mark.parametrize("activation", [None, "tanh"])
def test_dense_node_over_positions_solves_for_the_valid_ones_only(activation):
    nodes = ["position", {"op": "dense", "features": 6, "activation": activation}]
    programs = [compile_graph(nodes, n, (), rules={"states": "ibp"}, is_masked=n == 6) for n in (6, 4)]
    weights = random_weights(programs[0], scale=0.2)
    shapes = random_weights(programs[1])

    def truncate(tree):
        return jax.tree.map(lambda leaf, shape: leaf[: len(shape)], tree, shapes)

    loss, directions = programs[0].value_and_directions(weights, pad_batch(6, s=X[:, 0]))
    expected = programs[1].value_and_directions(truncate(weights), {"s": X[None, :, 0]})
    assert_close((loss, truncate(directions)), expected, 1e-6)


def test_cross_entropy_over_positions_has_no_padded_classes():
    term = {"op": "cross_entropy", "target": "y", "rule": "mbp"}
    programs = [
        compile_graph([expr("a * x", weights={"a": {}})], n, (), term, {"dtype": "int"}, is_masked=n == 6)
        for n in (6, 4)
    ]
    weights, labels = {"expr": {"a": 2.0}}, {"y": np.array([1])}
    actual = programs[0].value_and_directions(weights, pad_batch(6, s=X[:, 0]) | labels)
    assert actual[0] == pytest.approx(-special.log_softmax(2 * X[:, 0])[1])
    assert_close(actual, programs[1].value_and_directions(weights, {"s": X[None, :, 0]} | labels))


def test_two_masks_on_the_axes_of_a_score_matrix():
    program = compiled("""
        inputs:
          q: {shape: [4, 3], mask: m}
          k: {shape: [4, 3], mask: n}
          m: {shape: [4], dtype: bool}
          n: {shape: [4], dtype: bool}
        nodes: [{op: expr, from: [q, k], expr: "mean(softmax(q @ transpose(k)) @ k, 0)"}]
        objective: squared_error
    """)
    keys = pad_batch(4, k=X[1:])
    batch = pad_batch(4, q=X[:2]) | {"k": keys["k"], "n": keys["m"]}
    assert_close(program.forward({}, batch)[0], (special.softmax(X[:2] @ X[1:].T, -1) @ X[1:]).mean(0))


def test_scan_carry_takes_the_masks_of_its_body():
    body = [expr("carry + 1 + transpose", **{"from": ["carry", "transpose"]})]
    scan = {"op": "scan", "along": "transpose", "carry_shape": 8, "body": body}
    program = compile_graph(["transpose", scan], term=SUM)
    assert program.objective({}, pad_batch(8, s=X)) == pytest.approx((X + 1).sum())


def test_mask_key_skips_an_input_whose_features_are_as_many_as_the_positions():
    node = expr("mean(a * log(s) * y, 0)", mask="m", weights={"a": {}}, **{"from": ["y", "s"]})
    program = compile_graph([node], 3, term=SUM, target=[3], is_masked=False)
    batch = pad_batch(3, s=np.abs(X[:2])) | {"y": X[3:]}
    expected = (np.log(np.abs(X[:2])) * X[3]).mean(0).sum()
    assert_close(program.value_and_directions({"expr": {"a": 2.0}}, batch), (2 * expected, {"expr": {"a": expected}}))


def test_metrics_count_the_valid_positions_of_a_transposed_prediction(tmp_path):
    graph = mc.loads("""
        dtype: float64
        inputs: {s: {shape: [3, 3], mask: m}, m: {shape: [3], dtype: bool}, y: {shape: [3, 3]}}
        nodes: [{op: expr, expr: a * transpose(x), weights: {a: {init: 1}}, rate: 0}]
        objective: {op: squared_error, target: y}
    """)
    data = normal(0, s=(6, 3, 3), y=(6, 3, 3)) | {"m": np.arange(3) <= np.arange(6)[:, None] % 3}
    run = mc.run(graph, {"train.steps": 1}, tmp_path / "run", data=data, report=False)
    errors = (data["s"] - data["y"].swapaxes(1, 2))[data["m"]]
    assert run.summary["train_mae"] == pytest.approx(np.abs(errors).mean())


def test_data_may_hold_anything_in_the_padding_of_a_flattened_target():
    graph = mc.loads("""
        inputs: {s: {shape: [4, 2], mask: m}, m: {shape: [4], dtype: bool}, y: {shape: [8]}, z: {shape: [4]}}
        nodes: [flatten, {op: dense, features: 4}]
        objective: [{op: squared_error, from: flatten, target: y}, {op: squared_error, target: z}]
    """)
    assert {name: list_sources(spec.masks[:1]) for name, spec in build_input_specs(graph).items()} == {
        "s": ["m"],
        "m": [],
        "y": ["m"],
        "z": [],
    }


def test_run_ignores_the_padding_of_a_sliced_target_and_of_predicted_classes(tmp_path):
    graph = mc.loads("""
        dtype: float64
        inputs: {s: {shape: [4], mask: m}, m: {shape: [4], dtype: bool}, y: {dtype: int}, z: {shape: [3]}}
        nodes:
          - {name: tail, op: slice, from: s, start: 1}
          - {op: expr, from: s, expr: a * x, weights: {a: {init: 1}}, rate: 0}
        objective: [{op: cross_entropy, target: y}, {op: squared_error, from: tail, target: z}]
    """)
    data = pad_batch(4, s=np.array([-2.0, -1.0])) | {"y": np.array([1]), "z": np.array([[2.0, np.nan, np.nan]])}
    run = mc.run(graph, {"train.steps": 1}, tmp_path / "run", data=data, report=False)
    assert run.summary["train_loss"] == pytest.approx(np.log1p(np.exp(-1)) + 4.5)
    assert run.summary["train_accuracy"] == 1
    columns = run.predict({"s": data["s"], "m": data["m"]})
    assert (columns["prediction"][0], columns["probability_1"][0]) == (1, pytest.approx(special.expit(1)))


def test_explain_shows_each_mask():
    nodes = [{"op": "conv", "features": 2, "kernel_size": [3]}, expr("x[1:]"), "transpose", "flatten"]
    lines = [" ".join(line.split()) for line in compile_graph(nodes).explain().splitlines()]
    expected = ["conv (8, 2) (m, -)", "expr (7, 2) (m→7, -)", "transpose (2, 7) (-, m→7)", "flatten (14,) (2×m→7)"]
    assert all(any(text in line for line in lines) for text in expected)


@pytest.mark.parametrize(
    ("nodes", "settings", "message"),
    [
        ([{"op": "reshape", "shape": [4, 6]}], {}, "splits the positions; keep the masked axis whole"),
        ([expr("x[1:5] + x[::2]")], {}, "valid positions differ; choose one with `mask`"),
        ([expr("x[-7:3]")], {}, "count both ends of the slice from the same end"),
        (["transpose", "attention"], {}, "needs a last axis of features"),
        (["batch_norm"], {"tail": ()}, "needs a last axis of channels"),
        (
            [{"op": "scan", "length": 2, "body": [{"op": "dense", "features": 8}]}],
            {"tail": ()},
            "the carry has the masks",
        ),
        (
            [{"op": "ode", "dt": 1, "length": 2, "start": {"u": "x"}, "derivatives": {"u": "u"}}],
            {},
            "has a masked axis",
        ),
        (["tanh"], {"term": expr("mean(x) - mean(target)", target="y"), "target": [8, 3]}, "'target' has no mask"),
    ],
)
def test_node_whose_positions_cannot_be_tracked_is_refused(nodes, settings, message):
    with pytest.raises(mc.SpecError, match=message):
        compile_graph(nodes, **settings)


def test_function_that_reads_mask_as_input_needs_no_declaration():
    graph = mc.Graph(dtype="float64")
    mask, sequence = graph.input("m", 6, bool), graph.input("s", (6, 3), mask="m")
    graph.add(mc.ops.Function(lambda x, m: jax.nn.softmax(jnp.where(m, x @ x.T, -1e30)) @ x + 1), sequence, mask)
    graph.objective(mc.ops.Expr(expr="sum(x)"))
    expected = np.sum(special.softmax(X @ X.T, axis=1) @ X + 1)
    assert_close(mc.compile(graph).objective({}, pad_batch(6, start=1, s=X)), expected)


@pytest.mark.parametrize(
    ("node", "function"),
    [
        ({"op": "reshape", "shape": [2, 9]}, lambda x, mask: x.reshape(2, 9)),
        (expr("x[1:4] + x[::2]"), lambda x, mask: x[1:4] + x[::2]),
    ],
)
def test_existing_run_with_untrackable_mask_reads_padding_as_zeros(node, function, tmp_path):
    spec = {"inputs": {"s": {"shape": [6, 3], "mask": "m"}, "m": {"shape": [6], "dtype": "bool"}}, "nodes": [node]}
    (path := tmp_path / "spec.yaml").write_text(json.dumps(spec | {"objective": SUM}))
    with pytest.raises(mc.SpecError):
        mc.load(path)
    batch = pad_batch(6, s=X)
    expected = function(np.nan_to_num(batch["s"][0]), batch["m"][0])
    np.testing.assert_allclose(mc.compile(load_saved(path)).forward({}, batch)[0], expected, rtol=1e-5)


def compile_op(op, length=6, is_masked=True):
    graph = mc.Graph(dtype="float64")
    graph.input("m", length, bool)
    graph.add(
        mc.ops.Expr(expr="a * x", weights={"a": {}}), graph.input("s", (length, 3), mask="m" if is_masked else None)
    )
    graph.add(op)
    graph.objective(mc.ops.Expr(expr="sin(x + 1)"))
    return mc.compile(graph)


class MaskedMean(mc.Op):
    def forward(self, weights, inputs, context):
        return inputs[0].mean(0, where=None if context.mask is None else context.mask[:, None])


class TotalSquaredError(mc.ops.SquaredError):
    def forward(self, weights, inputs, context):
        return super().forward(weights, inputs, context).sum()


def center_sequence(x, mask):
    return x - x.mean(0, where=None if mask is None else mask[:, None])


OPS = {
    "positionwise": mc.ops.Function(lambda w, x: jax.nn.softmax(w * jnp.log(x**2) @ X.T), 0.5),
    "transposed": mc.ops.Function(lambda x: jnp.exp(x).T),
    "sums": mc.ops.Function(lambda x: (x.T @ jnp.exp(x) + jnp.tanh(x).sum(0)).ravel()),
    "causal": mc.ops.Function(lambda x: jax.lax.scan(lambda c, row: (c / 2 + row + 1,) * 2, x[0], x.cumsum(0))[1]),
    "loop": mc.ops.Function(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y.at[:, 0].add(jnp.cos(y[:, 1])), x)),
    "positional": mc.ops.Function(lambda x: jnp.take_along_axis(x, x.argsort(1), 1) + jnp.arange(len(x))[:, None]),
    "shifted": mc.ops.Function(lambda x: jnp.concatenate([x[:1], jnp.exp(x)[:-1]]) * jnp.pad(x, ((0, 1), (0, 0)))[1:]),
    "differences": mc.ops.Function(lambda x: jnp.diff(jnp.log(x**2), axis=0)),
    "causal_conv": mc.ops.Function(lambda x: jnp.convolve(jnp.pad(jnp.cos(x[:, 0]), (2, 0)), X[0], "valid")),
    "subclass": TotalSquaredError(),
    "reads_mask": MaskedMean(),
    "declared": mc.ops.Function(center_sequence, keeps_positions=True),
}


@pytest.mark.parametrize("name", OPS)
def test_masks_are_tracked_through_user_code(name):
    unpadded = compile_op(OPS[name], 4, is_masked=False)
    weights = random_weights(unpadded)
    expected = unpadded.value_and_directions(weights, {"s": X[None]})
    assert_close(compile_op(OPS[name]).value_and_directions(weights, pad_batch(6, start=1, s=X)), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(0),
        lambda x: x - x.max(0),
        lambda x: x[::-1],
        lambda x: x[-1],
        lambda x: x[:3],
        lambda x: x[-2:],
        lambda x: x[:-1].sum(0),
        lambda x: jnp.pad(jnp.exp(x), ((0, 1), (0, 0))),
        lambda x: jnp.exp(x).sum(),
        lambda x: x / len(x),
        lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y + y.sum(0) + 1, x),
        lambda x: np.full(len(x), 1 / len(x)) @ x,
        lambda x: jax.nn.softmax(x @ x.T) @ x,
        lambda x: jax.lax.scan(lambda carry, row: (carry / 2 + row, None), x[0], x)[0],
    ],
)
def test_user_code_that_would_read_the_padding_needs_a_declaration(function):
    with pytest.raises(mc.SpecError, match="declare `keeps_positions`"):
        compile_op(mc.ops.Function(function))


@pytest.mark.parametrize("branch", [lambda x: x / len(x), lambda x: x - x.mean(0)], ids=["length", "mean"])
def test_padded_length_inside_conditional_is_refused(branch):
    graph = mc.Graph()
    graph.input("is_valid", (8,), dtype=bool)
    graph.input("x", (8, 3), mask="is_valid")
    with pytest.raises(mc.SpecError, match="may depend on the padded length"):
        graph.add(mc.ops.Function(lambda x: jax.lax.cond(x[0, 0] > 0, branch, lambda x: x, x)), "x")
