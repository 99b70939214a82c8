"""Seeded graphs that branch, merge, tie and freeze, with mixed rules, against the method by brute force."""

import random

import numpy as np
import pytest
import reference as ref
from reference import GBP, assert_close, normal, random_weights

import moreau_compile as mc

WIDTH, NODES, ALPHA = 2, 7, 0.15
RULES = [GBP, {"rule": "mbp", "scale": 0.5}, {"rule": "ibp", "damping": 1.5}]
WAVE = mc.ops.Expr(expr="sin(a * x)", weights={"a": {"shape": [WIDTH]}})

# An op, its NumPy form, how many inputs it takes, and whether it has weights.
KINDS = [
    (mc.ops.Dense(features=WIDTH), ref.dense, 1, True),
    (mc.ops.Dense(features=WIDTH, activation="tanh"), ref.dense_tanh, 1, True),
    (WAVE, lambda weights, x: np.sin(weights["a"] * x), 1, True),
    (mc.ops.Position(), ref.shifted, 1, True),
    (mc.ops.Tanh(), ref.tanh, 1, False),
    (mc.ops.Add(), lambda _, left, right: left + right, 2, False),
    (mc.ops.Multiply(), lambda _, left, right: left * right, 2, False),
]


def random_graph(seed):
    """The graph, a function that records it for one example, and its frozen nodes."""
    draw = random.Random(seed)
    defaults = {"states": draw.choice(RULES), "weights": draw.choice(RULES)}
    graph = mc.Graph(dtype="float64", alpha=ALPHA, **defaults)
    names, nodes, owners, frozen = [graph.input("x", WIDTH)], [], {}, []
    graph.input("y", WIDTH)
    for index in range(NODES):
        op, function, arity, has_weights = draw.choice(KINDS[:2] if index == 0 else KINDS[:2] + KINDS)
        name, reads = f"node{index}", draw.choices(names[-3:], k=arity)
        own = {block: draw.choice(RULES) for block in ["states", "weights"][: 1 + has_weights] if draw.random() < 0.6}
        options, owner = {}, name if has_weights else None
        if has_weights and type(op) in owners and draw.random() < 0.6:
            owner, own["weights"] = owners[type(op)]
            options["tie"] = owner
        elif has_weights and index and draw.random() < 0.25:
            options["frozen"] = True
            frozen.append(name)
        rules = ({"states": GBP} if isinstance(op, mc.ops.Add) else defaults) | own
        if owner == name:
            owners[type(op)] = name, rules["weights"]
        names.append(graph.add(op, *reads, name=name, **own, **options))
        nodes.append((name, function, reads, rules | {"owner": owner}))

    reduction = draw.choice(["mean", "sum"])
    ends = {name: draw.choice(RULES) for name in names[1:] if all(name not in reads for _, _, reads, _ in nodes)}
    for name, rule in ends.items():
        graph.objective(mc.ops.SquaredError(), name, target="y", rule=rule, reduction=reduction)

    def record(tape, x, y):
        values = {"x": x}
        for name, function, reads, options in nodes:
            values[name] = tape.node(function, *(values[read] for read in reads), **options)
        for name, rule in ends.items():
            tape.term(ref.squared_error, values[name], y, rule=rule)

    return graph, record, frozen


@pytest.mark.parametrize("seed", range(10))
def test_a_random_graph_agrees_with_brute_force(seed):
    graph, record, frozen = random_graph(seed)
    program = mc.compile(graph, shortcuts=seed % 5 != 4)
    weights, batch = random_weights(program, seed), normal(seed, x=(4, WIDTH), y=(4, WIDTH))
    real = np.arange(4) != seed % 5
    tape = ref.Tape(weights, ALPHA, frozen)
    for x, y in zip(batch["x"][real], batch["y"][real], strict=True):
        record(tape, x, y)
    expected = tape.finish(1 / real.sum() if graph.reduction == "mean" else 1)
    assert_close(program.value_and_directions(weights, batch, mask=real), expected)
