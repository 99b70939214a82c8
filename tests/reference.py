"""The method by brute force, in NumPy and SciPy, and the few helpers that compare the compiler with it.

A rule is written as in a spec: `{"rule": "ibp", "damping": 0.5}`. Derivatives come from complex steps, which are
exact to rounding, so every φ here must accept complex arrays.
"""

import json
from dataclasses import dataclass
from functools import reduce
from textwrap import dedent

import jax
import numpy as np
from scipy import optimize

import moreau_compile as mc

GBP, MBP, IBP = {"rule": "gbp"}, {"rule": "mbp"}, {"rule": "ibp"}


def compiled(spec, shortcuts=True, dtype="float64", **values):
    """The program of a spec in which each `$name` stands for one of `values`."""
    text = f"dtype: {dtype}\n{dedent(spec)}"
    for name in sorted(values, key=len, reverse=True):
        text = text.replace(f"${name}", json.dumps(values[name]))
    return mc.compile(mc.loads(text), shortcuts=shortcuts)


def normal(seed, **shapes):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(size=shape) for name, shape in shapes.items()}


def random_weights(program, seed=0, scale=0.5):
    """Unlike `program.init` it compiles nothing, and leaves no bias at zero where a fault could hide."""
    generator = np.random.default_rng(seed)
    shapes = jax.eval_shape(program.init, jax.random.key(0))
    return jax.tree.map(lambda leaf: (scale * generator.normal(size=leaf.shape)).astype(leaf.dtype), shapes)


def assert_close(found, expected, tolerance=1e-7):
    """Each leaf agrees, relative to its own norm. A leaf that should vanish is measured against the largest."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    floor = 1e-6 * max(np.linalg.norm(leaf) for leaf in jax.tree.leaves(expected))
    for (path, leaf), wanted in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(leaf) == np.shape(wanted), jax.tree_util.keystr(path)
        error, size = np.linalg.norm(np.asarray(leaf, float) - wanted), max(np.linalg.norm(wanted), floor)
        assert error <= tolerance * size, f"{jax.tree_util.keystr(path)} is off by {error:.1e} of {size:.1e}"


def flatten(tree):
    """A pytree as one vector, and the way back."""
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([np.size(leaf) for leaf in leaves])
    parts = [(slice(end - np.size(leaf), end), np.shape(leaf)) for leaf, end in zip(leaves, ends, strict=True)]
    return ravel(leaves), lambda flat: structure.unflatten([flat[part].reshape(shape) for part, shape in parts])


def ravel(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def jacobian(function, point):
    return np.stack([np.imag(function(point + 1e-30j * axis)) * 1e30 for axis in np.eye(len(point))], axis=-1)


def back_propagate(rule, function, point, costate, share=1.0):
    """BP(φ)(z, λ), with the data terms multiplied by `share`."""
    start, unflatten = flatten(point)
    costate, inverts = ravel(costate), rule["rule"] == "ibp"
    scale, ridge = rule.get("scale", 1.0), rule.get("damping", 0.5) if inverts else 1.0

    def phi(flat):
        return ravel(function(unflatten(flat)))

    def change(move):
        return (phi(start - scale * move) - before) / scale

    def value(move):
        moved = change(move)
        return share * moved @ (costate + inverts * moved / 2) + ridge * move @ move / 2

    def gradient(move):
        return ridge * move - share * (costate + inverts * change(move)) @ jacobian(phi, start - scale * move)

    before, move = phi(start), np.zeros_like(start)
    if rule["rule"] == "gbp":
        move = -gradient(move)
    elif "step_size" in rule:
        for _ in range(rule["iterations"]):
            move = move - rule["step_size"] * gradient(move)
    else:
        # Values locate a minimiser to half of the digits; the root of the gradient gives the rest.
        move = optimize.minimize(value, move, jac=gradient, method="BFGS", options={"gtol": 1e-11}).x
        if np.linalg.norm(gradient(move)) > 1e-11:
            move = optimize.root(gradient, move, tol=1e-13).x
    return unflatten(move)


def moreau_gradient(function, point, alpha, low=-np.inf, high=np.inf):
    """argmin_y α·function(point − y) + ‖y‖²/2, with point − y kept between `low` and `high`."""
    start, unflatten = flatten(point)

    def value(at):
        return alpha * function(unflatten(at)) + (at - start) @ (at - start) / 2

    def gradient(at):
        return jacobian(value, at)

    box = optimize.Bounds(np.broadcast_to(low, start.shape), np.broadcast_to(high, start.shape))
    options = {"ftol": 0, "gtol": 1e-12}
    near = optimize.minimize(value, start.clip(low, high), jac=gradient, bounds=box, options=options).x
    exact = optimize.root(lambda at: at - (at - gradient(at)).clip(low, high), near, tol=1e-13).x
    return unflatten(start - exact)


@dataclass(eq=False)
class Value:
    array: np.ndarray
    costate: np.ndarray | float = 0.0
    depends_on_weights: bool = False


class Tape:
    """The two passes, recorded as they run. Call `node` and `term` for each example, then `finish`."""

    def __init__(self, weights, alpha=1.0, frozen=()):
        self.weights, self.alpha, self.frozen = weights, alpha, frozen
        self.calls, self.uses, self.terms, self.penalties = [], {}, [], []

    def node(self, function, *inputs, owner=None, states=GBP, weights=GBP, carry=False):
        """`function(own weights, *inputs)`. `owner` is a dotted path; `states` may be a function of the co-state."""
        inputs = [value if isinstance(value, Value) else Value(value) for value in inputs]
        own, trains = owner and _at(self.weights, owner), owner is not None and owner not in self.frozen
        moving = list(dict.fromkeys(value for value in inputs if value.depends_on_weights))
        output = Value(function(own, *(value.array for value in inputs)), 0.0, trains or bool(moving))
        for block in [moving[:1], moving[1:]] if carry and inputs[0].depends_on_weights else [moving]:
            self.calls += [(function, own, inputs, block, output, states)] * bool(block)
        if trains:
            self.uses.setdefault(owner, (weights, []))[1].append((function, inputs, output))
        return output

    def term(self, function, *inputs, rule=GBP):
        output = self.node(lambda _, *arrays: np.sum(function(*arrays)), *inputs, states=rule)
        output.costate = self.alpha
        self.terms.append(output.array)

    def penalty(self, function, owner, name, rule=GBP):
        self.penalties.append((lambda weight: np.sum(function(weight)), owner, name, rule))

    def finish(self, share=1.0):
        """The objective and the directions. `share` is 1/m under `reduction: mean`."""
        for call in reversed(self.calls):
            _send_costates(*call)
        loss, directions = share * sum(self.terms), jax.tree.map(np.zeros_like, self.weights)
        for owner, (rule, uses) in self.uses.items():

            def outputs(own, uses=uses):
                return [function(own, *(value.array for value in inputs)) for function, inputs, _ in uses]

            costates = [output.costate + np.zeros_like(output.array) for *_, output in uses]
            _at(directions, owner).update(back_propagate(rule, outputs, _at(self.weights, owner), costates, share))
        for function, owner, name, rule in self.penalties:
            loss += function(weight := _at(self.weights, owner)[name])
            if owner not in self.frozen:
                _at(directions, owner)[name] += back_propagate(rule, function, weight, self.alpha)
        return loss, directions


def _at(tree, path):
    return reduce(dict.__getitem__, path.split("."), tree)


def _send_costates(function, own, inputs, block, output, rule):
    def of_block(arrays):
        moved = dict(zip(block, arrays, strict=True))
        return function(own, *(moved.get(value, value.array) for value in inputs))

    costate = output.costate + np.zeros_like(output.array)
    if callable(rule):
        sent = [rule(costate)]
    else:
        sent = back_propagate(rule, of_block, [value.array for value in block], costate)
        if rule.get("renormalize") and ravel(sent).any():
            sent = [part * np.linalg.norm(costate) / np.linalg.norm(ravel(sent)) for part in sent]
    for value, part in zip(block, sent, strict=True):
        value.costate = value.costate + part


def dense(weights, x):
    return x @ weights["kernel"] + weights.get("bias", 0)


def dense_tanh(weights, x):
    return np.tanh(dense(weights, x))


def shifted(weights, x):
    """The `position` op. Under `gbp` its direction is the mean of the co-states that reach it."""
    return x + weights["table"]


def tanh(_, x):
    return np.tanh(x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def squared_error(x, target=0.0):
    return (x - target) ** 2 / 2


def cross_entropy(logits, labels):
    return -np.log(np.take_along_axis(softmax(logits), np.asarray(labels)[..., None], -1)[..., 0]) / np.size(labels)


def normalised(weights, x, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis, keepdims=True) + 1e-5) * weights["scale"] + weights["bias"]


def attention(weights, x, heads=1, causal=True):
    parts = [x @ weights[name] for name in ("query", "key", "value")] if weights else np.split(x, 3, -1)
    visible, mixed = np.tri(len(x)) if causal else 1, []
    for query, key, value in zip(*(np.split(part, heads, -1) for part in parts), strict=True):
        shares = visible * np.exp(query @ key.T / np.sqrt(query.shape[1]))
        mixed.append(shares / shares.sum(1, keepdims=True) @ value)
    return np.hstack(mixed) @ weights["output"] if weights else np.hstack(mixed)


def rnn_cell(weights, state, x):
    return np.tanh(x @ weights["input_kernel"] + dense(weights, state))


def gru_cell(weights, state, x):
    driven = (x @ weights["input_kernel"] + weights["bias"]).reshape(3, -1)
    recurrent = (state @ weights["kernel"]).reshape(3, -1)
    reset, update = sigmoid(driven[:2] + recurrent[:2])
    return state + (1 - update) * (np.tanh(driven[2] + reset * recurrent[2]) - state)


def lstm_cell(weights, carry, x):
    state, memory = carry.reshape(2, -1)
    gates = (x @ weights["input_kernel"] + dense(weights, state)).reshape(4, -1)
    memory = sigmoid(gates[0]) * np.tanh(gates[2]) + sigmoid(gates[1]) * memory
    return np.hstack([sigmoid(gates[3]) * np.tanh(memory), memory])
