"""Every op against NumPy, and `gbp` through it against `jax.grad`. A new op is one row of `ROWS`."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import numpy as np
import pytest
import reference as ref
from reference import GBP, assert_close, compiled, random_weights
from scipy import signal, special

import moreau_compile as mc

EXAMPLES = 3
IMAGE = (4, 5, 2)


class Row(NamedTuple):
    entry: str
    function: Callable
    """Of the weights and the inputs of one example."""
    shapes: tuple = ((4,),)
    """A range stands for an input of two integers from it."""


def plain(function):
    return lambda _, *inputs: function(*inputs)


def pieces(below, above, kink=0.0):
    return lambda x: np.where(x.real > kink, above(x), below(x))


def conv(stride, pads):
    def function(weights, x):
        padded = np.pad(np.atleast_3d(x), [*pads, (0, 0)])
        maps = [signal.correlate(padded, k.conj(), "valid", "direct") for k in np.moveaxis(weights["kernel"], -1, 0)]
        return np.concatenate(maps, -1)[:: stride[0], :: stride[1]] + weights.get("bias", 0)

    return function


def pool(combine, size, rows, columns):
    """Windows that begin at these rows and columns, cut off at the image's edges."""

    def window(x, top, left):
        return combine(x[max(top, 0) : top + size, max(left, 0) : left + size], axis=(0, 1))

    return lambda _, x: np.array([[window(x, top, left) for left in columns] for top in rows])


def last_state(cell, width):
    return lambda weights, x: reduce(partial(cell, weights), x, np.zeros(width))[:2]


def decay(weights, x):
    return reduce(lambda state, push: state + 0.1 * (push - state**3), weights["u"], x)


relu, absolute = pieces(np.zeros_like, np.positive), pieces(np.negative, np.positive)
VECTORS = ((4,), (4,))
# fmt: off
ROWS = {
    "identity": Row("op: identity", plain(np.positive)),
    "relu": Row("op: relu", plain(relu)),
    "relu6": Row("op: relu6", plain(lambda x: relu(x) - relu(x - 6))),
    "hard_tanh": Row("op: hard_tanh", plain(lambda x: relu(x + 1) - relu(x - 1) - 1)),
    "abs": Row("op: abs", plain(absolute)),
    "leaky_relu": Row("op: leaky_relu, slope: 0.2", plain(pieces(lambda x: 0.2 * x, np.positive))),
    "tanh": Row("op: tanh", ref.tanh),
    "sigmoid": Row("op: sigmoid", plain(ref.sigmoid)),
    "softplus": Row("op: softplus", plain(lambda x: np.log(1 + np.exp(x)))),
    "elu": Row("op: elu", plain(pieces(np.expm1, np.positive))),
    "gelu": Row("op: gelu", plain(lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2)),
    "silu": Row("op: silu", plain(lambda x: x * ref.sigmoid(x))),
    "softmax": Row("op: softmax", plain(ref.softmax), ((2, 3),)),
    "log_softmax": Row("op: log_softmax", plain(lambda x: np.log(ref.softmax(x))), ((2, 3),)),
    "dense": Row("op: dense, features: 2", ref.dense),
    "dense-wide": Row("op: dense, features: 3, bias: false", ref.dense, ((2, 2),)),
    "dense-tanh": Row("op: dense, features: 2, activation: tanh", ref.dense_tanh),
    "dense-narrowing": Row("op: dense, features: 2, activation: sigmoid", lambda w, x: ref.sigmoid(ref.dense(w, x)),
                           ((2, 9),)),
    "conv": Row("op: conv, features: 2, kernel_size: 2", conv((1, 1), [(0, 1), (0, 1)]), ((3, 3, 2),)),
    "conv-strided": Row(
        "op: conv, features: 1, kernel_size: [3, 3], stride: 2", conv((2, 2), [(0, 1), (1, 1)]), ((4, 5),)
    ),
    "conv-valid": Row(
        "op: conv, features: 2, kernel_size: [2, 3], stride: [1, 2], padding: valid, bias: false, activation: tanh",
        lambda w, x: np.tanh(conv((1, 2), [(0, 0), (0, 0)])(w, x)), ((3, 5, 1),),
    ),
    "conv-padded": Row("op: conv, features: 1, kernel_size: 2, padding: 1", conv((1, 1), [(1, 1)] * 2), ((2, 3, 1),)),
    "max_pool": Row("op: max_pool, size: 2", pool(np.max, 2, [0, 2], [0, 2]), (IMAGE,)),
    "max_pool-same": Row(
        "op: max_pool, size: 3, stride: 2, padding: same", pool(np.max, 3, [0, 2], [-1, 1, 3]), (IMAGE,)
    ),
    "max_pool-one": Row("op: max_pool, size: [1, 2]", pool(np.max, 2, [0], [0]), ((1, 2, 1),)),
    "avg_pool": Row("op: avg_pool, size: 2", pool(np.mean, 2, [0, 2], [0, 2]), (IMAGE,)),
    "avg_pool-same": Row(
        "op: avg_pool, size: 3, stride: 2, padding: same", pool(np.mean, 3, [0, 2], [-1, 1, 3]), (IMAGE,)
    ),
    "global_avg_pool": Row("op: global_avg_pool", plain(lambda x: x.mean((0, 1))), (IMAGE,)),
    "global_max_pool": Row("op: global_max_pool", plain(lambda x: x.max((0, 1))), (IMAGE,)),
    "flatten": Row("op: flatten", plain(np.ravel), ((2, 3),)),
    "reshape": Row("op: reshape, shape: [-1, 2]", plain(lambda x: x.reshape(3, 2)), ((2, 3),)),
    "transpose": Row("op: transpose, axes: [1, 2, 0]", plain(lambda x: np.moveaxis(x, 0, 2)), ((2, 3, 1),)),
    "slice": Row("op: slice, start: 1, step: 2", plain(lambda x: x[:, 1::2]), ((2, 4),)),
    "slice-index": Row("op: slice, index: -1, axis: 0", plain(lambda x: x[-1]), ((2, 3),)),
    "concat": Row("op: concat", plain(lambda *parts: np.hstack(parts)), ((2, 1), (2, 3))),
    "add": Row("op: add", plain(np.add), VECTORS),
    "multiply": Row("op: multiply", plain(np.multiply), VECTORS),
    "dropout": Row("op: dropout, probability: 0.3", plain(np.positive)),
    "layer_norm": Row("op: layer_norm", partial(ref.normalised, axis=-1), ((2, 4),)),
    "batch_norm": Row("op: batch_norm", lambda w, x: x / np.sqrt(1 + 1e-5) * w["scale"] + w["bias"], ((2, 3),)),
    "embedding": Row("op: embedding, vocabulary: 4, features: 2", lambda w, ids: w["table"][ids], (range(3),)),
    "position": Row("op: position", ref.shifted),
    "attention": Row("op: attention, heads: 2", partial(ref.attention, heads=2), ((3, 2),)),
    "attention-bare": Row(
        "op: attention, heads: 2, causal: false, project: false", partial(ref.attention, heads=2, causal=False),
        ((2, 12),),
    ),
    "expr": Row(
        "op: expr, expr: a * sin(x) + b, weights: {a: {shape: [4]}, b: {}}", lambda w, x: w["a"] * np.sin(x) + w["b"]
    ),
    "expr-affine": Row("op: expr, expr: x @ a - 2 * in1, weights: {a: {shape: [3, 2]}}",
                       lambda w, x, y: x @ w["a"] - 2 * y, ((3,), (2,))),
    "rnn": Row("op: rnn, features: 2", last_state(ref.rnn_cell, 2), ((3, 3),)),
    "gru": Row("op: gru, features: 2", last_state(ref.gru_cell, 2), ((3, 3),)),
    "lstm": Row("op: lstm, features: 2", last_state(ref.lstm_cell, 4), ((3, 3),)),
    "scan": Row("op: scan, length: 2, body: [tanh]", plain(lambda x: np.tanh(np.tanh(x)))),
    "ode": Row("op: ode, length: 3, dt: 0.1, start: {s: x}, controls: {u: {}}, derivatives: {s: u - s**3}", decay),
    "squared_error": Row("op: squared_error", plain(ref.squared_error), VECTORS),
    "absolute_error": Row("op: absolute_error", plain(lambda x, y: absolute(x - y)), VECTORS),
    "huber": Row("op: huber, delta: 0.7", plain(lambda x, y: special.huber(0.7, x - y)), VECTORS),
    "hinge": Row("op: hinge", plain(lambda x, y: relu(1 - (2 * np.eye(3)[y] - 1) * x)), ((2, 3), range(3))),
    "cross_entropy": Row("op: cross_entropy", plain(ref.cross_entropy), ((2, 3), range(3))),
    "binary_cross_entropy": Row(
        "op: binary_cross_entropy", plain(lambda x, y: np.log(1 + np.exp(x)) - x * y), ((2,), range(2))
    ),
}
# fmt: on


def probe(row, states=GBP, weights=GBP, alpha=1.0, shortcuts=True, dtype="float64"):
    """The op, with a trainable shift before each input of real numbers and an objective after it."""
    inputs, shifts, reads = {}, [], []
    for index, shape in enumerate(row.shapes):
        whole = isinstance(shape, range)
        inputs[f"data{index}"] = {"shape": [2], "dtype": "int"} if whole else {"shape": shape}
        shifts += [] if whole else [f"{{name: in{index}, op: position, from: data{index}}}"]
        reads.append(f"data{index}" if whole else f"in{index}")
    node = f"{{name: node, {row.entry}, from: $reads, rules: $rules}}"
    spec = (
        f"inputs: $inputs\nalpha: $alpha\nnodes: [{', '.join([*shifts, node])}]\nobjective: {{op: expr, expr: sin(x)}}"
    )
    rules = {"states": states, "weights": weights}
    return compiled(spec, shortcuts, dtype, inputs=inputs, reads=reads, rules=rules, alpha=alpha)


def batch_for(row, examples=EXAMPLES):
    generator = np.random.default_rng(1)
    return {
        f"data{index}": generator.choice(shape, (examples, 2))
        if isinstance(shape, range)
        else generator.normal(size=(examples, *shape))
        for index, shape in enumerate(row.shapes)
    }


def record(row, own, batch, alpha=1.0, **rules):
    """The tape of `probe`, and the op's outputs."""
    tape, outputs = ref.Tape(own, alpha), []
    for example in zip(*batch.values(), strict=True):
        inputs = [
            tape.node(ref.shifted, data, owner=f"in{index}") if f"in{index}" in own else data
            for index, data in enumerate(example)
        ]
        output = tape.node(row.function, *inputs, owner="node" if "node" in own else None, **rules)
        tape.term(np.sin, output)
        outputs.append(output.array)
    return tape, np.array(outputs)


def test_every_op_has_a_row():
    built_in = {name for name, kind in mc.Scan.registry.items() if kind.__module__.startswith("moreau_compile.")}
    assert built_in == {name.partition("-")[0] for name in ROWS}


@pytest.mark.parametrize("name", ROWS)
def test_the_output_is_numpys_and_gbp_is_the_gradient(name):
    row = ROWS[name]
    program, generic = probe(row, alpha=0.5), probe(row, alpha=0.5, shortcuts=False)
    weights, batch = random_weights(program), batch_for(row)

    @jax.jit
    def everything(weights, batch, key):
        return (
            program.forward(weights, batch, buffers=program.init_buffers()),
            jax.value_and_grad(program.objective)(weights, batch, key=key),
            [each.value_and_directions(weights, batch, key=key) for each in (program, generic)],
        )

    output, (loss, gradient), answers = jax.device_get(everything(weights, batch, jax.random.key(0)))
    assert_close(output, record(row, weights, batch)[1], 1e-12)
    for answer in answers:
        assert_close(answer, (loss, jax.tree.map(lambda leaf: 0.5 * leaf, gradient)), 1e-9)
