"""Every op under every rule, over small and large, thin and wide shapes, against `jax.grad` of the same graph."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import moreau_compile as mc
from benchmarks.targets import Result
from benchmarks.timing import race, training_step
from moreau_compile.ops import OPS
from moreau_compile.ops.activations import Activation
from moreau_compile.ops.losses import Loss


class Size(NamedTuple):
    name: str
    rows: int
    width: int
    positions: int
    """The side of an image, and a quarter of a sequence's length."""


SIZES = (Size("one", 1, 32, 8), Size("thin", 4096, 8, 2), Size("wide", 16, 1024, 2), Size("usual", 128, 128, 8))
ONLY_GBP = ("flatten", "reshape", "transpose", "slice", "concat", "add", "dropout", "identity")
"""They move values about, and ignore the default rules."""


def cases(size: Size) -> dict[str, tuple[tuple[int, ...], dict[str, Any]]]:
    """For each name, the shape of one example and the node."""
    width, narrow = size.width, max(size.width // 8, 4)
    vector, image, sequence = (width,), (2 * size.positions, 2 * size.positions, narrow), (4 * size.positions, narrow)
    dense, conv = {"op": "dense", "features": width}, {"op": "conv", "features": narrow, "kernel_size": 3}
    on_vectors = [name for name, kind in OPS.items() if issubclass(kind, Activation | Loss) and name not in ONLY_GBP]
    return {
        **{
            name: (vector, {"op": name}) for name in (*on_vectors, "softmax", "log_softmax", "layer_norm", "batch_norm")
        },
        **{name: (image, {"op": name}) for name in ("max_pool", "avg_pool", "global_max_pool", "global_avg_pool")},
        **{name: (sequence, {"op": name, "features": narrow}) for name in ("rnn", "gru", "lstm")},
        "dense": (vector, dense),
        "dense+tanh": (vector, dense | {"activation": "tanh"}),
        "conv": (image, conv),
        "conv+tanh": (image, conv | {"activation": "tanh"}),
        "attention": (sequence, {"op": "attention", "heads": 2}),
        "position": (sequence, {"op": "position"}),
        "embedding": (sequence[:1], {"op": "embedding", "vocabulary": 1000, "features": width}),
        "multiply": (vector, {"op": "multiply", "from": ["before", "x"]}),
        "expr": (vector, {"op": "expr", "expr": "a * sin(x)", "weights": {"a": {"shape": vector, "init": 1}}}),
    }


def _problem(shape: tuple[int, ...], entry: dict[str, Any], block: str, rule: str, rows: int) -> Any:
    """The node between two dense layers, as it would stand in a network; a loss ends the graph."""
    graph, random, looks_up = mc.Graph(), np.random.default_rng(0), entry["op"] == "embedding"
    graph.input("x", shape, int if looks_up else float)
    batch = {"x": random.integers(1000, size=(rows, *shape)) if looks_up else random.normal(size=(rows, *shape))}
    if not looks_up:
        graph.add(mc.ops.Dense(features=shape[-1]), name="before")
    if issubclass(OPS[entry["op"]], Loss):
        labels = entry["op"] == "cross_entropy"
        graph.input("y", () if labels else shape, int if labels else float)
        batch["y"] = random.integers(2, size=(rows,) if labels else (rows, *shape))
        graph.objective(OPS[entry["op"]](), target="y", rule=rule, name="node")
    else:
        graph.extend([mc.Node.read(entry | {"name": "node", "rules": {block: rule}})])
        graph.add(mc.ops.Dense(features=shape[-1]))
        graph.objective(mc.ops.SquaredError(), coefficient=0.01)
    return mc.compile(graph), jax.device_put(batch)


def sweep(names: list[str], rounds: int) -> Iterator[Result]:
    for size in SIZES:
        for name, (shape, entry) in cases(size).items():
            if names and name not in names:
                continue
            program, batch = _problem(shape, entry, "states", "gbp", size.rows)
            weights = program.init(jax.random.key(0))
            backprop = training_step(program.objective, weights, batch)
            blocks = ["states"] * (entry["op"] != "embedding") + ["weights"] * ("node" in weights)
            for block, rule in [("states", "gbp"), *((block, rule) for block in blocks for rule in ("mbp", "ibp"))]:
                ours = training_step(_problem(shape, entry, block, rule, size.rows)[0].loss, weights, batch)
                work = f"{name}, {rule} {block}, {size.name} {size.rows}×{shape}"
                yield Result(
                    work, "backprop", None, race(ours, backprop, rounds), (ours.peak_bytes, backprop.peak_bytes)
                )
