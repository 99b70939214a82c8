"""A user's own op, rule and solver, named with `mc.register` and used from a spec."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from reference import IBP, MBP, assert_close, compiled, normal, random_weights

import moreau_compile as mc
from moreau_compile.ops import OPS
from moreau_compile.plugins import load_plugin
from moreau_compile.rules import RULES
from moreau_compile.solvers import SOLVERS

SPEC = """
    inputs: {x: {shape: [2]}}
    nodes: [{op: position}, $node]
    objective: {op: squared_error}
"""
BATCH = normal(0, x=(1, 2))


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    known = [(registry, set(registry)) for registry in (OPS, RULES, SOLVERS)]
    yield
    for registry, names in known:
        for name in set(registry) - names:
            del registry[name]


def by_scipy(own, function, **options):
    tape = ref.Tape(own)
    tape.term(
        ref.squared_error, tape.node(function, tape.node(ref.shifted, BATCH["x"][0], owner="position"), **options)
    )
    return tape.finish()


def test_an_op_with_only_a_forward_function_gets_every_rule():
    @mc.register("ripple")
    class Ripple(mc.Op):
        height: float = 1.0

        def initial_weights(self, key, context):
            return {"phase": jnp.zeros(context.shape, context.dtype)}

        def forward(self, weights, inputs, context):
            return self.height * jnp.sin(inputs[0] + weights["phase"])

    program = compiled(SPEC, node={"op": "ripple", "height": 0.5, "rules": {"states": "mbp", "weights": "ibp"}})
    weights = random_weights(program)
    expected = by_scipy(weights, lambda own, x: 0.5 * np.sin(x + own["phase"]), owner="ripple", states=MBP, weights=IBP)
    assert_close(program.value_and_directions(weights, BATCH), expected)


def test_a_rule_serves_states_and_weights_and_its_settings_may_be_traced():
    @mc.register("signs")
    class Signs(mc.Rule):
        traced = ("size",)
        size: float = 1.0

        def solve(self, block):
            return jax.tree.map(lambda leaf: self.size * jnp.sign(leaf), block.gradient()), None

    rules = {"states": {"rule": "signs", "size": 2}, "weights": "signs"}
    program = compiled(SPEC, node={"op": "dense", "features": 2, "rules": rules})
    weights = random_weights(program)
    signs = jax.tree.map(np.sign, by_scipy(weights, ref.dense, owner="dense")[1])
    _, directions = program.value_and_directions(weights, BATCH, settings={"dense.weights.size": 3.0})
    assert_close(directions["position"]["table"], 2 * signs["position"]["table"])
    assert_close(directions["dense"]["kernel"], 3 * signs["dense"]["kernel"])


def test_a_solver_only_proposes_steps_and_the_loop_guards_them():
    proposals = []

    @mc.register("reckless")
    class Reckless(mc.Solver):
        def propose(self, problem, here, memory):
            proposals.append(here)
            return -50 * here.gradient, memory

    program = compiled(SPEC, node={"op": "tanh", "rules": {"states": {"rule": "ibp", "solver": "reckless"}}})
    weights = random_weights(program)
    assert_close(program.value_and_directions(weights, BATCH), by_scipy(weights, ref.tanh, states=IBP))
    assert proposals


@pytest.mark.parametrize(
    ("name", "base", "message"),
    [
        ("dense", mc.Op, "already registered"),
        ("MBP", mc.Rule, "already registered"),
        ("auto", mc.Solver, "already"),
        ("thing", object, "not an op, a rule or a solver"),
        (None, mc.Op, "needs a name"),
    ],
)
def test_a_bad_registration_is_refused(name, base, message):
    with pytest.raises(mc.SpecError, match=message):
        mc.register(name)(type("Mine", (base,), {"__module__": __name__}))


def test_a_plugin_file_may_be_loaded_twice(tmp_path):
    lines = ["import moreau_compile as mc", "@mc.register('twice')", "class Twice(mc.Op):"]
    lines += ["    def forward(self, weights, inputs, context):", "        return 2 * inputs[0]"]
    (path := tmp_path / "mine.py").write_text("\n".join(lines))
    load_plugin(path)
    load_plugin(path)
    assert_close(compiled(SPEC, node="twice").forward({"position": {"table": np.zeros(2)}}, BATCH), 2 * BATCH["x"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\n1 / 0", r"mine\.py:2: .*ZeroDivisionError"),
        ("\n\ndef (", r"mine\.py:3: .*SyntaxError"),
        (None, "not a Python file"),
    ],
)
def test_a_broken_plugin_is_reported_with_its_line(tmp_path, text, message):
    if text:
        (tmp_path / "mine.py").write_text(text)
    with pytest.raises(mc.SpecError, match=message):
        load_plugin(tmp_path / "mine.py")


def test_plain_numeric_fields_accept_expressions_and_constants():
    @mc.register("affine")
    class Affine(mc.Op):
        slope: float
        count: int | None = None
        offsets: tuple[float, ...] = ()
        note: str = ""

        def forward(self, weights, inputs, context):
            return self.slope * inputs[0]

    text = "constants: {width: 3}\ninputs: {x: }\nobjective: squared_error\nnodes: [{op: affine, %s}]"
    graph = mc.loads(text % "slope: 1/2, count: 2 * width, offsets: [1, width / 4], note: 1/2")
    assert graph.placed["affine"].declaration.op == Affine(slope=0.5, count=6, offsets=(1, 0.75), note="1/2")
    with pytest.raises(mc.SpecError, match=r"<spec>:4: slope: 'height' is not a number.*\(width\)"):
        mc.loads(text % "slope: height")
    with pytest.raises(mc.SpecError, match="<spec>:4: count: "):
        mc.loads(text % "slope: 1, count: 1/2")


def test_arity_may_be_one_count():
    @mc.register("difference")
    class Difference(mc.Op):
        arity = 2

        def forward(self, weights, inputs, context):
            return inputs[0] - inputs[1]

    program = compiled(SPEC, node={"op": "difference", "from": ["position", "x"]})
    assert_close(program.forward({"position": {"table": np.ones(2)}}, BATCH), np.ones((1, 2)))
    with pytest.raises(mc.SpecError, match="takes 2 input"):
        compiled(SPEC, node="difference")
    with pytest.raises(mc.SpecError, match=r"Invalid\.arity is 'two'"):
        type("Invalid", (mc.Op,), {"__module__": __name__, "arity": "two"})
