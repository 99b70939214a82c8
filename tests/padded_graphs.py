"""Random graphs over sequences, and their comparison with the same graphs on unpadded sequences.

`python tests/padded_graphs.py FIRST STOP` compares the graphs of more seeds than the test suite does.
"""

import json
import random
import sys

import jax
import numpy as np
from reference import random_weights

import moreau_compile as mc
from moreau_compile.masks.axes import compute_validity

LENGTH, FEATURES = 4, 5
PADDED_LENGTHS = (FEATURES, 8, 11)
GARBAGE = (np.nan, np.inf, -1e30, 7.0)


def expr(text, **weights):
    return {"op": "expr", "expr": text, "names": ["x", "z"][: 1 + ("z" in text)], "weights": weights}


def scan(*body, **settings):
    return {"op": "scan", "along": "$x", "carry_shape": FEATURES, "body": list(body), **settings}


DENSE = {"op": "dense", "features": FEATURES}
CELL = [{"op": "concat", "from": ["carry", "$x"]}, DENSE | {"activation": "tanh"}]
ODE = {"op": "ode", "dt": 0.1, "start": {"s": [0.5] * FEATURES}, "weights": {"k": {}}}
POINTWISE = [{"op": "tanh"}, {"op": "softplus"}, {"op": "dropout", "probability": 0.3}, expr("a * x + 1", a={})]
POINTWISE += [expr("log(x**2 + 1) / cos(x / 9)"), expr("where(x > -1, a * log(x + 2), x)", a={})]
NORMALIZING = [{"op": "softmax"}, {"op": "log_softmax"}, expr("softmax(x)"), expr("x - mean(x) + max(x) * min(x)")]

# Each row has the axes of the inputs and of the output, and nodes of that signature. T is a sequence's positions,
# S those of a new sequence of another length, and F is features.
SIGNATURES = [
    *((axes, axes, POINTWISE + NORMALIZING) for axes in ("TF", "FT", "TT", "T")),
    ("F", "F", [DENSE, *POINTWISE]),
    ("TF", "TF", [DENSE, DENSE | {"activation": "tanh"}, {"op": "layer_norm"}, {"op": "batch_norm"}]),
    ("TF", "TF", [{"op": "attention", "causal": causal} for causal in (False, True)]),
    ("TF", "TF", [DENSE | {"op": op, "output": "all", "reverse": op == "gru"} for op in ("rnn", "gru", "lstm")]),
    ("TF", "TF", [scan(*CELL, output="all"), expr("cumsum(x + 1)"), expr("x[::-1] * x"), expr("x - x[-1] + x[0]")]),
    ("TF", "TF", [{"op": "conv", "features": FEATURES, "kernel_size": [size]} for size in (1, 2, 3)]),
    ("TF", "TF", [{"op": op, "size": [3], "stride": 1, "padding": "same"} for op in ("max_pool", "avg_pool")]),
    ("TF", "TF", [ODE | {"along": "$x", "output": "all", "derivatives": {"s": "k * t - s * tanh($x)"}}]),
    ("TF", "SF", [expr("x[1:] - x[:-1]"), expr("diff(x)"), expr("x[::2]"), expr("x[-2:]"), expr("x[:0:-1]")]),
    ("TF", "SF", [{"op": "slice", "axis": 0, "start": 1}, {"op": "slice", "axis": 0, "stop": 2}]),
    ("TF", "SF", [{"op": "conv", "features": FEATURES, "kernel_size": [2], "padding": p} for p in ("valid", 1)]),
    ("TF", "SF", [{"op": "conv", "features": FEATURES, "kernel_size": [3], "stride": s} for s in (2, 3)]),
    ("TF", "SF", [{"op": op, "size": [2]} for op in ("max_pool", "avg_pool")]),
    ("TF", "SF", [{"op": op, "size": [3], "padding": "same"} for op in ("max_pool", "avg_pool")]),
    ("TF", "F", [{"op": "global_avg_pool"}, {"op": "global_max_pool"}, expr("mean(x + 1, 0)"), scan(*CELL)]),
    ("TF", "F", [{"op": "slice", "axis": 0, "index": -1}, {"op": "gru", "features": FEATURES}]),
    ("TF", "F", [ODE | {"length": 2, "derivatives": {"s": "k * s + mean($x + 1, 0)"}}]),
    ("TF", "T", [expr("sum(x**2, 1)"), expr("logsumexp(x)"), expr("x @ w", w={"shape": [FEATURES]})]),
    ("TF", "T", [{"op": "slice", "index": 1}]),
    ("TF", "S", [{"op": "flatten"}]),
    ("TF", "FT", [{"op": "transpose"}, expr("transpose(x + 1)")]),
    ("TF", "TT", [expr("x @ transpose(x + 1) / 3"), expr("tanh(sum(x[:, None] - x[None] / 2, -1))")]),
    ("TF", "FF", [expr("transpose(x + 1) @ x / 3")]),
    ("FF", "F", [{"op": "global_max_pool"}, expr("mean(x, 1)")]),
    ("FT", "TF", [{"op": "transpose", "axes": [1, 0]}]),
    ("FT", "FT", [expr("cumsum(x)"), expr("x[:, ::-1]")]),
    ("FT", "T", [{"op": "global_avg_pool"}, {"op": "global_max_pool"}, expr("x[2]")]),
    ("FT", "F", [expr("logsumexp(x)"), expr("mean(x + 1, -1)"), {"op": "slice", "index": -1}]),
    ("FT", "S", [{"op": "flatten"}]),
    ("FT", "FS", [expr("concat(x, x + 1)"), {"op": "slice", "start": 1}]),
    ("TT", "T", [expr("mean(x + 1, 0)"), expr("logsumexp(x)"), {"op": "global_max_pool"}, expr("x[-1]")]),
    ("TT", "S", [{"op": "flatten"}]),
    ("T", "TF", [expr("x[:, None] * w + 1", w={"shape": [FEATURES]}), expr("transpose([x, x + 1, x**2, -x, 1])")]),
    ("T", "S", [expr("concat(x, [1, 2], x[1:])"), expr("diff(x)")]),
    ("T", "F", [{"op": "rnn", "features": FEATURES}, expr("norm(x + 1) * w + logsumexp(x)", w={"shape": [FEATURES]})]),
    ("TF TF", "TF", [{"op": "add"}, {"op": "multiply"}, expr("where(x > z, x, z + 1)")]),
    ("TF F", "TF", [expr("x * z + z")]),
    ("T TF", "F", [expr("x @ z"), expr("dot(softmax(x), z + 1)")]),
    ("TT TF", "TF", [expr("softmax(x) @ z")]),
    ("FT TF", "FF", [expr("(x + 1) @ z / 3")]),
    ("T T", "S", [{"op": "concat"}]),
]  # fmt: skip
RULES = [
    {"states": "gbp", "weights": "gbp"},
    {"states": {"rule": "mbp", "solver": "gd", "step_size": 0.2, "iterations": 2}, "weights": "mbp"},
    {"states": "ibp", "weights": "ibp"},
    {"states": "mbp", "weights": "ibp"},
]


def load_graph(nodes, term, rules, length, is_masked, target=None):
    inputs = {"s": {"shape": [length, FEATURES]} | ({"mask": "m"} if is_masked else {})}
    inputs |= {"m": {"shape": [length], "dtype": "bool"}} | ({"y": target} if target else {})
    spec = {"dtype": "float64", "alpha": 0.02, "inputs": inputs, "rules": rules, "nodes": nodes, "objective": term}
    return mc.loads(json.dumps(spec))


def draw_nodes(generator, node_count):
    """Return random nodes that lead to the last one. A sequence is never shortened to fewer than two positions."""
    nodes, values = [DENSE | {"name": "n0", "from": "s"}], [("n0", "TF", 0)]
    while len(nodes) <= node_count:
        name, axes, sequence = values[-1]
        signature, output, choices = generator.choice([row for row in SIGNATURES if row[0].split()[0] == axes])
        reads = [name]
        for other_axes in signature.split()[1:]:
            others = [v[0] for v in values[:-1] if v[1] == other_axes and (v[2] == sequence or other_axes == "F")]
            reads += generator.sample(others, min(len(others), 1))
        if len(reads) < len(signature.split()):
            continue
        node = json.loads(json.dumps(generator.choice(choices)).replace("$x", name)) | {"name": f"n{len(nodes)}"}
        node |= {} if "along" in node else {"from": reads}
        if "S" in output:
            shape = load_graph([*nodes, node], "squared_error", {}, LENGTH, False).type_of(node["name"]).shape
            if not 2 <= shape[output.index("S")] <= 40:
                continue
        nodes.append(node)
        values.append((node["name"], output.replace("S", "T"), len(nodes) if "S" in output else sequence))
    return nodes


def draw_mask(generator, length):
    """Return the masks of three examples: padded at the end, at the start, and anywhere."""
    positions = np.arange(length)
    scattered = np.isin(positions, generator.sample(range(length), LENGTH))
    return np.stack([positions < LENGTH, positions >= length - LENGTH, scattered])


def find_valid_entries(value_type, mask, shape):
    is_valid = compute_validity(value_type.masks[: len(shape)], {"m": mask})
    return np.broadcast_to(True if is_valid is None else is_valid, (len(mask), *shape))


def pad_values(values, is_valid, generator):
    garbage = [-7, 99] if values.dtype == int else GARBAGE
    padded = np.array(generator.choices(garbage, k=is_valid.size), values.dtype).reshape(is_valid.shape)
    padded[is_valid] = values.ravel()
    return padded


def compute_results(graph, weights, batch):
    program = mc.compile(graph)

    def compute(weights, batch):
        result = program.apply(weights, batch, key=jax.random.key(0))
        return result.loss, result.directions, result.buffers, program.forward(weights, batch, buffers=result.buffers)

    return jax.device_get(jax.jit(compute)(weights, batch))


def compare_padded_graph(seed, node_count, padded_lengths=PADDED_LENGTHS, rules=None):
    """Assert that the objective, directions, buffers and outputs of a random graph do not depend on its padding."""
    generator, numbers = random.Random(seed), np.random.default_rng(seed)
    nodes, rules = draw_nodes(generator, node_count), rules or generator.choice(RULES)
    output_type = load_graph(nodes, "squared_error", {}, FEATURES, True).type_of(nodes[-1]["name"])
    terms = [
        {"op": "squared_error"},
        {"op": "huber"},
        {"op": "expr", "expr": "mean(sin(x - target)) + sum(x * target)"},
    ]
    terms += [{"op": "cross_entropy"}] * (not output_type.masks[-1])
    term = generator.choice(terms) | {"target": "y", "rule": "gbp" if rules == RULES[0] else "mbp"}
    has_labels = term["op"] == "cross_entropy"

    def load_with_target(length, is_masked):
        value_type = load_graph(nodes, "squared_error", {}, length, is_masked).type_of(nodes[-1]["name"])
        target = {"shape": value_type.shape[: -1 if has_labels else None], "dtype": "int" if has_labels else "float"}
        return load_graph(nodes, term, rules, length, is_masked, target), value_type, target["shape"]

    graph, _, shape = load_with_target(LENGTH, False)
    weights, sequences = random_weights(mc.compile(graph), seed, 0.4), numbers.normal(size=(3, LENGTH, FEATURES))
    targets = numbers.integers(FEATURES, size=(3, *shape)) if has_labels else numbers.normal(size=(3, *shape))
    expected = compute_results(graph, weights, {"s": sequences, "y": targets})
    for length in padded_lengths:
        (graph, value_type, shape), mask = load_with_target(length, True), draw_mask(generator, length)
        batch = {
            "m": mask,
            "s": pad_values(sequences, np.repeat(mask[..., None], FEATURES, -1), generator),
            "y": pad_values(targets, find_valid_entries(value_type, mask, shape), generator),
        }
        *results, output = compute_results(graph, weights, batch)
        is_valid = find_valid_entries(value_type, mask, value_type.shape)
        message = f"seed {seed}, length {length}: {nodes}, {term}, {rules}"
        assert not output[~is_valid].any(), message
        actual = (*results, output[is_valid].reshape(expected[-1].shape))
        for leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            np.testing.assert_allclose(leaf, expected_leaf, 1e-6, 1e-8, equal_nan=False, err_msg=message)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for seed in range(*map(int, sys.argv[1:])):
        compare_padded_graph(seed, node_count=6)
