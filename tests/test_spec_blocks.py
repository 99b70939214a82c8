"""Blocks expand to the nodes that one would write by hand."""

import jax
import numpy as np
import pytest
from spec_samples import RESIDUAL, assert_one_fault, assert_same_graph, edited, faults_of, node_of

import moreau_compile as mc


def test_a_repeated_block_equals_its_nodes_written_out():
    nodes = "".join(
        f"- {{name: stage/{n}/up, op: dense, features: 8}}\n- {{name: stage/{n}/relu, op: relu}}\n"
        f"- {{name: stage/{n}/down, op: dense, features: 4}}\n"
        f"- {{name: stage/{n}/sum, op: add, from: [{source}, stage/{n}/down]}}\n"
        for n, source in [(1, "x"), (2, "stage/1/sum")]
    )
    written = RESIDUAL[: RESIDUAL.index("blocks")] + "nodes:\n" + nodes + RESIDUAL[RESIDUAL.index("- {name: head") :]
    assert_same_graph(mc.loads(RESIDUAL), mc.loads(written))


def test_nested_blocks_scans_and_expressions_keep_their_meaning():
    graph = mc.loads("""
        dtype: float64
        inputs: {other: {shape: 2}, input: {shape: 2}}
        blocks:
          affine:
            parameters: {gain: 2}
            nodes:
              - {name: scaled, op: expr, expr: $gain * input}
              - {op: expr, expr: scaled - input**2}
          mix:
            inputs: [left, right]
            parameters: {shift: }
            nodes:
              - {name: inner, op: affine, gain: 1 + $shift}
              - name: loop
                op: scan
                length: 2
                body: [affine, {op: expr, expr: affine + right}]
              - {op: expr, from: [loop, inner], expr: loop * inner}
        nodes:
          - {name: late, op: tanh, from: mixed}
          - {name: mixed, op: mix, from: [other, input], shift: 0.5}
          - {op: expr, from: [late, mixed], expr: late + mixed}
        objective: {op: expr, from: [expr, mixed], expr: sum(expr + mixed)}
    """)
    left, right = np.array([[0.1, 0.2]]), np.array([[0.3, -0.4]])
    carry = inner = 1.5 * left - left**2
    for _ in range(2):
        carry = 2 * carry - carry**2 + right
    program = mc.compile(graph)
    output = program.forward(program.init(jax.random.key(0)), {"other": left, "input": right})
    np.testing.assert_allclose(output, np.tanh(carry * inner) + carry * inner, rtol=1e-12)
    assert_same_graph(graph, mc.loads(mc.dumps(graph)))


def test_a_use_gives_its_options_to_the_nodes_that_can_take_them():
    options = "repeat: 2, frozen: true, rate: 0.5, rules: {states: mbp, weights: ibp}"
    own = "features: $width, frozen: false, rules: {weights: gbp}"
    graph = mc.loads(edited(RESIDUAL, "repeat: 2", options, "features: $width", own))
    found = {name: node_of(graph, f"stage/2/{name}") for name in ("up", "relu", "down", "sum")}
    assert {name: (n.frozen, n.rate, n.rules.states, n.rules.weights) for name, n in found.items()} == {
        "up": (True, 0.5, mc.MBP(), mc.IBP()),
        "relu": (False, 1, mc.MBP(), mc.IBP()),
        "down": (False, 0.5, mc.MBP(), mc.GBP()),
        "sum": (False, 1, None, None),
    }
    assert_same_graph(graph, mc.loads(mc.dumps(graph)))


def test_a_use_can_be_tied_to_another():
    twin = "{name: twin, op: residual, width: 4, repeat: 2, tie: stage}"
    graph = mc.loads(edited(RESIDUAL, "{name: head, op: dense, features: 4}", twin))
    assert list(graph.weight_shapes()) == [f"stage/{n}/{name}" for n in (1, 2) for name in ("up", "down")]
    assert node_of(graph, "twin/2/down").tie == "stage/2/down"


@pytest.mark.parametrize(
    ("old", "new", "line", "cause", "remedy"),
    [
        ("- relu", "- rleu", 7, "unknown op 'rleu'", "'relu'"),
        ("[input, down]", "[input, dwon]", 9, "nothing is named 'dwon'", "'down'"),
        ("[input, down]", "[input, up]", 9, "'stage/1/up' of shape (8,)", "make the shapes equal"),
        ("$hidden", "$hiden", 6, "no parameter 'hiden'", "'hidden'"),
        ("- relu", "- {op: residual, width: 4}", 7, "uses itself: residual → residual", "`repeat`"),
        ("name: up", "name: input", 6, "name of the block's input", "rename"),
        ("parameters:", "paramters:", 4, "unknown key 'paramters'", "'parameters'"),
        ("op: residual", "op: residul", 11, "unknown op 'residul'", "'residual'"),
        ("width: 4", "widht: 4", 11, "no parameter 'widht'", "'width'"),
        ("width: 4, ", "", 11, "parameter 'width' is missing", "add it"),
        ("width: 4", "width: 0, hidden: 1", 11, "features: 0 is out of range", "from 1 to"),
        ("repeat: 2", "repeat: 0", 11, "repeat: 0 is out of range", "from 1 to"),
        ("repeat: 2", "repeat: 1e9", 11, "past the limit of 10,000 nodes", "scan"),
        ("repeat: 2", "rules: {states: mpb}", 11, "unknown rule 'mpb'", "'mbp'"),
        ("repeat: 2", "from: [x, y]", 11, "the block reads input", "one name for each"),
        ("repeat: 2", "from: z", 11, "nothing is named 'z'", "x, y"),
        ("repeat: 2", "tie: head", 11, "not another use of this block", "same list"),
        ("name: head", "name: stage", 11, "'stage' is used twice", "rename"),
    ],
)
def test_a_fault_is_told_once_at_its_line(old, new, line, cause, remedy):
    assert_one_fault(edited(RESIDUAL, old, new), line, cause, remedy)


@pytest.mark.parametrize(
    ("use", "limit"),
    [("p: 1, repeat: 10", "10,000 nodes"), ("p: " + "$p" * 50, "500,000 values")],
    ids=["nodes", "text"],
)
def test_blocks_that_multiply_are_refused(use, limit):
    blocks = "".join(f"  b{n}: {{parameters: {{p: 1}}, nodes: [{{op: b{n + 1}, {use}}}]}}\n" for n in range(12))
    text = f"nodes: [b0]\nobjective: huber\nblocks:\n{blocks}  b12: {{parameters: {{p: 1}}, nodes: [relu]}}"
    (line,) = faults_of(text)
    assert f"past the limit of {limit}" in line
