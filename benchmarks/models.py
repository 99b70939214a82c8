"""The models of the targets, each as a graph and again by hand in plain JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import moreau_compile as mc
from benchmarks.timing import Contender, training_step

CLASSES = 10


@dataclass(frozen=True)
class Model:
    graph: mc.Graph
    logits: Callable[[Any, jax.Array], jax.Array]
    """The same function by hand, of the graph's weights."""
    batch: dict[str, jax.Array]

    def by_hand(self, weights: Any, batch: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(self.logits(weights, batch["x"]), batch["y"]).mean()

    def ours(self) -> Contender:
        program = mc.compile(self.graph)
        return training_step(program.loss, program.init(jax.random.key(0)), self.batch)

    def backprop(self) -> Contender:
        return training_step(self.by_hand, mc.compile(self.graph).init(jax.random.key(0)), self.batch)


def _begin(shape: Sequence[int], **rules: Any) -> mc.Graph:
    graph = mc.Graph(**rules)
    graph.input("x", shape)
    graph.input("y", dtype=int)
    return graph


def _finish(graph: mc.Graph, features: Callable[[Any, jax.Array], jax.Array], rows: int) -> Model:
    graph.add(mc.ops.Dense(features=CLASSES), name="logits", weights="gbp", states="gbp")
    graph.objective(mc.ops.CrossEntropy(), target="y")
    random = np.random.default_rng(0)
    batch = {
        "x": random.standard_normal((rows, *graph.given["x"].shape), "float32"),
        "y": random.integers(CLASSES, size=rows),
    }
    return Model(graph, lambda weights, x: _dense(weights["logits"], features(weights, x)), jax.device_put(batch))


def _dense(layer: Any, x: jax.Array) -> jax.Array:
    return x @ layer["kernel"] + layer["bias"]


def mlp(sizes: Sequence[int], rows: int, activation: str = "relu", inside: bool = False, **rules: Any) -> Model:
    """With `inside` each layer and its activation are one node."""
    graph = _begin(sizes[:1], **rules)
    for depth, features in enumerate(sizes[1:]):
        graph.add(mc.ops.Dense(features=features, activation=activation if inside else None), name=f"layer{depth}")
        if not inside:
            graph.add(mc.ops.OPS[activation]())

    def hidden(weights: Any, x: jax.Array) -> jax.Array:
        for depth in range(len(sizes) - 1):
            x = getattr(jax.nn, activation)(_dense(weights[f"layer{depth}"], x))
        return x

    return _finish(graph, hidden, rows)


def convnet(side: int, channels: Sequence[int], rows: int, **rules: Any) -> Model:
    """5×5 convolutions with relu, and 2×2 max pooling after all but the last."""
    graph = _begin((side, side, 3), **rules)
    for depth, features in enumerate(channels):
        graph.add(mc.ops.Conv(features=features, kernel_size=5), name=f"layer{depth}")
        graph.add(mc.ops.Relu())
        graph.add(mc.ops.MaxPool(size=2) if depth < len(channels) - 1 else mc.ops.Flatten())

    def hidden(weights: Any, x: jax.Array) -> jax.Array:
        for depth in range(len(channels)):
            layer, layout = weights[f"layer{depth}"], ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, layer["kernel"], (1, 1), "SAME", None, None, layout) + layer["bias"]
            if depth < len(channels) - 1:
                half = x.shape[1] // 2
                x = x[:, : 2 * half, : 2 * half].reshape(rows, half, 2, half, 2, -1).max((2, 4))
            x = jax.nn.relu(x)
        return x.reshape(rows, -1)

    return _finish(graph, hidden, rows)


def recurrent(cell: str, units: int, steps: int, rows: int, inputs: int = 1, **rules: Any) -> Model:
    graph = _begin((steps, inputs), **rules)
    graph.add(mc.ops.OPS[cell](features=units), name="cell")

    def hidden(weights: Any, x: jax.Array) -> jax.Array:
        own = weights["cell"]

        def advance(carry: Any, driven: jax.Array) -> tuple[Any, None]:
            state, memory = carry
            total = driven + state @ own["kernel"]
            if cell == "rnn":
                return (jnp.tanh(total), memory), None
            admit, forget, news, emit = jnp.split(total, 4, axis=-1)
            memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(admit) * jnp.tanh(news)
            return (jax.nn.sigmoid(emit) * jnp.tanh(memory), memory), None

        zeros = jnp.zeros((rows, units), x.dtype)
        start = (zeros, None if cell == "rnn" else zeros)
        return jax.lax.scan(advance, start, x.swapaxes(0, 1) @ own["input_kernel"] + own["bias"])[0][0]

    return _finish(graph, hidden, rows)


def transformer(width: int, positions: int, rows: int, heads: int = 4, **rules: Any) -> Model:
    """One block: causal attention and a two-layer perceptron, each after a layer norm and around a skip."""
    graph = _begin((positions, width), **rules)
    first = graph.add(mc.ops.Dense(features=width), name="embed")
    graph.add(mc.ops.LayerNorm(), name="norm1")
    second = graph.add(mc.ops.Add(), first, graph.add(mc.ops.Attention(heads=heads), name="attend"))
    graph.add(mc.ops.LayerNorm(), name="norm2")
    graph.add(mc.ops.Dense(features=4 * width, activation="gelu"), name="up")
    graph.add(mc.ops.Add(), second, graph.add(mc.ops.Dense(features=width), name="down"))
    graph.add(mc.ops.GlobalAvgPool())

    def normed(layer: Any, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * layer["scale"] + layer["bias"]

    def hidden(weights: Any, x: jax.Array) -> jax.Array:
        x = _dense(weights["embed"], x)
        own, normal = weights["attend"], normed(weights["norm1"], x)
        parts = [(normal @ own[name]).reshape(rows, positions, heads, -1) for name in ("query", "key", "value")]
        x += jax.nn.dot_product_attention(*parts, is_causal=True).reshape(x.shape) @ own["output"]
        x += _dense(weights["down"], jax.nn.gelu(_dense(weights["up"], normed(weights["norm2"], x))))
        return x.mean(1)

    return _finish(graph, hidden, rows)
