"""Loops against the same graph unrolled by hand, and masked sequences against sequences cut short."""

from functools import partial

import jax
import numpy as np
import pytest
import reference as ref
from reference import GBP, IBP, MBP, assert_close, compiled, normal, random_weights

ALPHA = 0.2
PRESENT = np.array([[1, 1, 1], [1, 1, 0], [0, 1, 0]], bool)


def check(spec, record, batch, frozen=(), **values):
    """`record(tape, **example)` unrolls one example. Under a mask it is given only the real positions."""
    program = compiled(f"        alpha: {ALPHA}{spec}", **values)
    weights = random_weights(program)
    tape, examples = ref.Tape(weights, ALPHA, frozen), len(next(iter(batch.values())))
    for index in range(examples):
        example = {name: rows[index] for name, rows in batch.items()}
        real = example.pop("present", None)
        record(tape, **(example if real is None else {name: value[real] for name, value in example.items()}))
    if "present" in batch:
        padded = {name: rows.copy() for name, rows in batch.items()}
        for name in padded.keys() - {"present"}:
            padded[name][~batch["present"]] = -7 if padded[name].dtype == int else np.nan
        batch = padded
    assert_close(program.value_and_directions(weights, batch), tape.finish(1 / examples))


def at_step(function, *steps):
    """A φ that uses one step's own weights."""
    return lambda weights, *inputs: function(jax.tree.map(lambda leaf: leaf[steps], weights), *inputs)


def element(tape, sequence, step):
    return tape.node(lambda _, x: x[step], sequence)


def add(_, *parts):
    return sum(parts)


@pytest.mark.parametrize(
    ("shared", "states", "weights"), [(True, MBP, IBP), (True, IBP, MBP), (False, IBP, IBP), (False, GBP, MBP)]
)
def test_a_stack_with_shared_or_per_step_weights(shared, states, weights):
    spec = """
        inputs: {x: {shape: [2]}}
        rules: {states: $states, weights: $weights}
        nodes:
          - name: stack
            op: scan
            length: 3
            shared: $shared
            body:
              - {name: up, op: dense, features: 1, activation: tanh}
              - {name: down, op: dense, features: 2}
              - {op: add, from: [carry, down]}
        objective: {op: squared_error}
    """

    def record(tape, x):
        layer = partial(tape.node, states=states, weights=weights)
        for step in range(3):
            up, down = (f if shared else at_step(f, step) for f in (ref.dense_tanh, ref.dense))
            x = tape.node(add, x, layer(down, layer(up, x, owner="stack.up"), owner="stack.down"))
        tape.term(ref.squared_error, x)

    check(spec, record, normal(0, x=(2, 2)), shared=shared, states=states, weights=weights)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_along_a_masked_sequence_with_a_tie_and_a_value_from_outside(reverse):
    spec = """
        inputs: {x: {shape: [3, 2], mask: present}, present: {shape: [3], dtype: bool}}
        rules: {states: ibp, weights: ibp}
        nodes:
          - {name: first, op: dense, features: 2, from: x}
          - {name: codes, op: tanh}
          - {name: summary, op: global_avg_pool}
          - name: loop
            op: scan
            along: codes
            carry_shape: [2]
            reverse: $reverse
            output: all
            body:
              - {name: gate, op: expr, expr: sin(carry) * codes + summary, from: [carry, codes, summary]}
              - {op: dense, features: 2, tie: first}
        objective: {op: squared_error, rule: mbp}
    """

    def record(tape, x):
        layer = partial(tape.node, ref.dense, owner="first", states=IBP, weights=IBP)
        codes = tape.node(ref.tanh, layer(x), states=IBP)
        summary, carry = tape.node(lambda _, rows: rows.mean(0), codes), np.zeros(2)
        for step in range(len(x))[:: -1 if reverse else 1]:
            inputs = carry, element(tape, codes, step), summary
            carry = layer(tape.node(lambda _, c, code, mean: np.sin(c) * code + mean, *inputs, states=IBP))
            tape.term(ref.squared_error, carry, rule=MBP)

    check(spec, record, normal(0, x=(3, 3, 2)) | {"present": PRESENT}, reverse=reverse)


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True), (False, False)])
def test_nested_scans(outer, inner):
    spec = """
        inputs: {x: {shape: [2]}}
        rules: {states: ibp, weights: ibp}
        nodes:
          - name: outer
            op: scan
            length: 2
            shared: $outer
            body:
              - {name: inner, op: scan, length: 3, shared: $inner, body: [{name: layer, op: dense, features: 2}]}
              - {name: fixed, op: position, frozen: true}
        objective: {op: squared_error}
    """

    def record(tape, x):
        for first in range(2):
            steps = [first][outer:]
            for second in range(3):
                layer = at_step(ref.dense, *steps, *[second][inner:])
                x = tape.node(layer, x, owner="outer.inner.layer", states=IBP, weights=IBP)
            x = tape.node(at_step(ref.shifted, *steps), x, owner="outer.fixed", states=IBP)
        tape.term(ref.squared_error, x)

    check(spec, record, normal(0, x=(2, 2)), ["outer.fixed"], outer=outer, inner=inner)


CELLS = {"rnn": (ref.rnn_cell, 2), "gru": (ref.gru_cell, 2), "lstm": (ref.lstm_cell, 4)}


@pytest.mark.parametrize(
    ("op", "states", "weights", "reverse", "output"),
    [
        ("rnn", IBP, IBP, False, "last"),
        ("rnn", MBP, MBP, True, "all"),
        ("gru", IBP, MBP, True, "last"),
        ("lstm", MBP, IBP, False, "all"),
    ],
)
def test_a_cell_on_masked_tokens_has_a_block_for_its_carry_and_one_for_its_input(op, states, weights, reverse, output):
    spec = """
        inputs: {ids: {shape: [3], dtype: int, mask: present}, present: {shape: [3], dtype: bool}}
        rules: {states: $states, weights: $weights}
        nodes:
          - {name: words, op: embedding, vocabulary: 3, features: 1, from: ids}
          - {name: cell, op: $op, features: 2, reverse: $reverse, output: $output}
        objective: {op: expr, expr: cos(x + 1)}
    """
    cell, width = CELLS[op]

    def record(tape, ids):
        carry = np.zeros(width)
        for step, token in enumerate(ids[:: -1 if reverse else 1]):
            word = tape.node(lambda own, token: own["table"][token], token, owner="words", weights=weights)
            carry = tape.node(cell, carry, word, owner="cell", states=states, weights=weights, carry=True)
            if output == "all" or step == len(ids) - 1:
                tape.term(lambda carry: np.cos(carry[:2] + 1), carry)

    batch = {"ids": np.array([[0, 1, 0], [2, 2, 0], [0, 1, 0]]), "present": PRESENT}
    check(spec, record, batch, op=op, states=states, weights=weights, reverse=reverse, output=output)


@pytest.mark.parametrize(("states", "weights", "causal"), [(MBP, IBP, False), (IBP, MBP, True)])
def test_masked_positions_count_nowhere_in_a_language_model(states, weights, causal):
    spec = """
        inputs:
          ids: {shape: [3], dtype: int, mask: present}
          next: {shape: [3], dtype: int}
          present: {shape: [3], dtype: bool}
        rules: {states: $states, weights: $weights}
        nodes:
          - {name: words, op: embedding, vocabulary: 3, features: 2, from: ids}
          - {name: mix, op: attention, causal: $causal}
          - {name: logits, op: dense, features: 3}
        objective: {op: cross_entropy, target: next, rule: mbp}
    """

    def record(tape, ids, next):
        node = partial(tape.node, states=states, weights=weights)
        words = node(lambda own, ids: own["table"][ids], ids, owner="words")
        logits = node(ref.dense, node(partial(ref.attention, causal=causal), words, owner="mix"), owner="logits")
        tape.term(ref.cross_entropy, logits, next, rule=MBP)

    ids = np.array([[0, 1, 2], [2, 2, 0], [0, 1, 0]])
    check(
        spec, record, {"ids": ids, "next": ids[::-1], "present": PRESENT}, states=states, weights=weights, causal=causal
    )


def test_masked_positions_count_nowhere_in_batch_norm_and_pooling():
    spec = """
        inputs: {x: {shape: [3, 2], mask: present}, present: {shape: [3], dtype: bool}}
        alpha: 0.2
        nodes:
          - {name: first, op: dense, features: 2, activation: tanh, from: x}
          - {name: norm, op: batch_norm, rules: {states: ibp, weights: ibp}}
          - {name: mean, op: global_avg_pool}
          - {name: top, op: global_max_pool, from: first}
        objective: {op: expr, expr: sin(mean + top), from: [mean, top]}
    """
    program = compiled(spec)
    weights, x = random_weights(program), normal(0, x=(3, 3, 2))["x"]
    tape = ref.Tape(weights, 0.2)
    hidden = tape.node(ref.dense_tanh, x[PRESENT], owner="first")
    rows = tape.node(partial(ref.normalised, axis=0), hidden, owner="norm", states=IBP, weights=IBP)
    for part in (slice(0, 3), slice(3, 5), slice(5, 6)):
        tape.term(lambda rows, hidden, part=part: np.sin(rows[part].mean(0) + hidden[part].max(0)), rows, hidden)
    assert_close(program.value_and_directions(weights, {"x": x, "present": PRESENT}), tape.finish(1 / 3))


def test_dropout_draws_anew_at_each_step_and_for_each_example():
    spec = """
        inputs: {x: {shape: [4000]}}
        nodes: [{op: position}, {op: scan, length: 2, body: [{op: dropout, probability: 0.5}]}]
        objective: {op: expr, expr: x}
    """
    weights, batch = {"position": {"table": np.zeros(4000)}}, {"x": np.ones((2, 4000))}
    loss, directions = compiled(spec).value_and_directions(weights, batch, key=jax.random.key(0))
    survivors = np.asarray(directions["position"]["table"]) / 2
    assert loss == 2 * survivors.sum()
    np.testing.assert_allclose(np.bincount(survivors.astype(int)) / 4000, [9 / 16, 6 / 16, 1 / 16], atol=0.03)


@pytest.mark.parametrize("rule", [GBP, IBP], ids=["gbp", "ibp"])
def test_an_expression_with_no_slope_at_zero_is_safe_on_a_masked_sequence(rule):
    spec = """
        inputs: {x: {shape: [3], mask: present}, present: {shape: [3], dtype: bool}}
        rules: {states: $rule, weights: $rule}
        nodes:
          - {name: ratio, op: expr, from: x, expr: 1 + exp(a / x), weights: {a: {}}}
          - {op: expr, expr: log(x) + sum(x), rules: {states: gbp}}
          - {op: expr, expr: sqrt(x)}
        objective: {op: squared_error}
    """

    def record(tape, x):
        ratio = tape.node(lambda own, x: 1 + np.exp(own["a"] / x), x, owner="ratio", weights=rule)
        total = tape.node(lambda _, x: np.log(x) + x.sum(), ratio)
        tape.term(ref.squared_error, tape.node(lambda _, x: np.sqrt(x), total, states=rule))

    check(spec, record, {"x": 4 + normal(0, x=(3, 3))["x"], "present": PRESENT}, rule=rule)
