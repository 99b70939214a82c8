"""Only a result or a `SpecError` may come out of the parsers. FUZZ=30 makes the search 30 times as long."""

import os
from contextlib import suppress

import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from spec_samples import MLP, SAMPLES, assert_same_graph

import moreau_compile as mc
from moreau_compile.expressions.syntax import FUNCTIONS
from moreau_compile.spec.overrides import parse_override

seeded = settings(
    max_examples=60 * int(os.environ.get("FUZZ", "1")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def keys_of(value, prefix=""):
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [key for step, part in parts for key in (f"{prefix}{step}", *keys_of(part, f"{prefix}{step}."))]


KEYS = {name: keys_of(yaml.safe_load(text)) for name, text in SAMPLES.items()}
OPTIONS = ["name", "from", "tie", "mask", "rules", "frozen", "repeat", "body", "along", "names", "inherited", "self"]
WORDS = sorted({key.rpartition(".")[2] for keys in KEYS.values() for key in keys} | {*mc.ops.OPS, "carry", "$width"})
words = st.sampled_from(OPTIONS) | st.sampled_from(WORDS)
scalars = st.none() | st.booleans() | st.integers(-2, 5) | st.integers() | st.floats() | st.text(max_size=4) | words
values = st.recursive(scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(words, v, max_size=3), max_leaves=5)
marks = st.sampled_from([*"{}[],:-&*!|>'\"#%?$\t\n ", "<<: ", "&a ", "*a", "\n  ", "\n---\n", "1e999"]) | st.text(
    max_size=2
)

atoms = st.sampled_from(["x", "width", "hidden", "label", "image", "pi", "0", "-1", "0.5", "1e308", "[1, 2]"])
expressions = st.recursive(
    atoms,
    lambda e: (
        st.builds("({} {} {})".format, e, st.sampled_from(["+", "*", "/", "//", "%", "**", "@", "<", "^", "and"]), e)
        | st.builds("{}({})".format, st.sampled_from(sorted(FUNCTIONS)), st.lists(e, max_size=3).map(", ".join))
        | st.builds("{}[{}]".format, e, st.sampled_from(["0", "9", "::0", "1:1", "None", "...", "0, 0", "x", "1e99"]))
    ),
    max_leaves=5,
)


def loads_or_refuses(text, overrides=None):
    try:
        graph = mc.loads(text, overrides)
    except mc.SpecError as error:
        assert all(fault.place and fault.cause and fault.remedy for fault in error.faults)
    else:
        assert_same_graph(graph, mc.loads(mc.dumps(graph)))


@seeded
@given(st.sampled_from(sorted(SAMPLES)), st.data())
def test_damaged_text(name, data):
    text = SAMPLES[name]
    for start, length, mark in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 8), marks), max_size=2)
    ):
        text = text[:start] + mark + text[start + length :]
    loads_or_refuses(text)


@seeded
@given(st.sampled_from(sorted(SAMPLES)), st.data())
def test_any_value_under_any_key(name, data):
    known = st.sampled_from(KEYS[name])
    keys = known | st.builds("{}.{}".format, known, words)
    loads_or_refuses(SAMPLES[name], data.draw(st.dictionaries(keys, values, min_size=1, max_size=2)))


@seeded
@given(st.lists(marks | words | st.sampled_from("=."), max_size=8).map("".join))
def test_assignments(text):
    with suppress(mc.SpecError):
        loads_or_refuses(MLP, dict([parse_override(text), parse_override(f"alpha={text}")]))


@seeded
@given(expressions | st.text(max_size=8))
def test_expressions(text):
    loads_or_refuses(MLP, {"nodes.relu": {"op": "expr", "expr": text}})
    loads_or_refuses(MLP, {"constants.other": text})
