"""Specs as people write them, and the faults that they make."""

import subprocess
import sys

import pytest
from spec_samples import MLP, PENDULUM, SAMPLES, SCAN, assert_one_fault, assert_same_graph, edited, faults_of, op_of

import moreau_compile as mc
from moreau_compile.loading import located

RELU = "{op: relu, rules: {states: mbp}}"


def test_scalars_mean_what_was_typed():
    graph = mc.loads(edited(MLP, "hidden", "on", "logits", "no", "seed: 0", "seed: 010", "name: mlp", "name: 1.10"))
    assert list(graph.placed) == ["flatten", "on", "relu", "no"]
    assert graph.sections["train"].seed == 10
    assert graph.sections["optimizer"].learning_rate.start == 0.001
    assert (graph.method.name, graph.method.alpha, op_of(graph, "on").features) == ("1.10", 0.5, 6)
    assert_same_graph(graph, mc.loads(mc.dumps(graph)))


def test_merge_keys_chain_and_the_local_key_wins():
    graph = mc.loads("""
        x-base: &base {op: dense, features: 2, bias: false}
        x-wide: &wide {<<: *base, features: 5}
        inputs: {x: {shape: 3}}
        nodes:
          - {name: a, activation: tanh, <<: *wide}
          - {name: b, <<: [*base, *wide]}
          - {name: c, features: 7, <<: *wide}
        objective: {op: expr, expr: sum(x)}
    """)
    assert [(op_of(graph, name).features, op_of(graph, name).bias) for name in "abc"] == [(n, False) for n in (5, 2, 7)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_in_another_letter_case(tmp_path, encoding):
    (tmp_path / "clean.yaml").write_text(edited(MLP, "sgd", "adam", ", momentum: 0.9", ""))
    shouted = edited(MLP, "sgd", "Adam", ", momentum: 0.9", "", "ibp", "IBP", "dense", "Dense", "true", "True")
    (tmp_path / "saved.yaml").write_text(shouted, encoding, newline="\r\n")
    assert_same_graph(mc.load(tmp_path / "saved.yaml"), mc.load(tmp_path / "clean.yaml"))


@pytest.mark.parametrize(
    ("old", "new", "line", "cause", "remedy"),
    [
        ("oracle: backprop", "alpha: 2", 16, "'alpha' is given twice, on lines 15 and 16", "remove one"),
        ("learning_rate", "learnig_rate", 18, "unknown key 'learnig_rate'", "'learning_rate'"),
        ("op: dense", "op: dens", 11, "unknown op 'dens'", "'dense'"),
        ("features: width", "featurs: width", 11, "unknown key 'featurs'", "'features'"),
        ("op: relu", "op: relu, from: hiden", 12, "nothing is named 'hiden'", "'hidden'"),
        ("target: label", "target: lable", 14, "nothing is named 'lable'", "'label'"),
        ("inputs:", "input:", 3, "unknown key 'input'", "'inputs'"),
        ("nodes:", "Nodes:", 9, "unknown key 'Nodes'", "'nodes'"),
        ("dtype: int", "dtype: integer", 5, "unknown dtype 'integer'", "int"),
        (RELU, "{op: expr, expr: max(x, 0)}", 12, "splits max(x, 0) at its comma", 'quote it: "max(x, 0)"'),
        (RELU, "{op: expr, expr: clip(x, 0, 1) + 1, name: a}", 12, "at its comma", '"clip(x, 0, 1) + 1"'),
        (RELU, "{op: expr, expr: x[0] * x}", 12, "not valid YAML", "quote an expression"),
        ("damping: 1.0", "damping: 0,5", 8, "splits 0,5 at its comma", "decimal point"),
        ("alpha: 1/2", "alpha: 0,5", 15, "'0,5' is not a number", "decimal point"),
        ("name: mlp", "name:\xa0mlp", 2, "not valid YAML", "no-break space"),
        ("name: mlp", "```yaml", 1, "not valid YAML", "remove the lines of ```"),
        ("alpha: 1/2", "alpha: 1 – 1/2", 15, "not a valid expression", "retype the en dash"),
        ("alpha: 1/2", "dtype: [null]", 15, "unknown choice", "float32"),
        ("  states", "\tstates", 7, "not valid YAML", "spaces"),
        ("op: relu", "op: relu, from: logits", 12, "cycle: 'relu' → 'logits' → 'relu'", "`from`"),
        ("name: logits,", "name: logits, from: hidden,", 12, "nothing reads node 'relu'", "remove it"),
        ("name: logits", "name: hidden", 13, "'hidden' is used twice", "rename"),
        (RELU, "{op: add, from: [hidden, flatten]}", 12, "'hidden' of shape (6,) and 'flatten' of shape (4,)", "equal"),
        ("damping: 1.0", "damping: 0", 8, "damping: 0 is out of range", "greater than 0"),
        ("damping: 1.0", "damping: .nan", 8, "out of range", "finite number"),
        ("alpha: 1/2", "alpha: -1", 15, "alpha: -1 is out of range", "at least 0"),
        ("features: 3", "features: 0", 13, "features: 0 is out of range", "from 1 to"),
        ("features: 3", "features: 2.5", 13, "out of range", "whole number"),
        ("width: 6", "width: six", 2, "'six' is not a number", "write one"),
        (RELU, "{op: expr, expr: x.__class__}", 12, "not allowed in an expression", "use numbers"),
        (RELU, "{op: expr, expr: \"__import__('os')\"}", 12, "unknown function '__import__'", "use one of"),
        (RELU, "{op: expr, expr: x * 9**9**9}", 12, "too large", "finite"),
        ("alpha: 1/2", "alpha: !!python/object/apply:math.sqrt [4]", 15, "tag '!!python", "never runs code"),
        ("alpha: 1/2", "alpha: &a [*a]", 15, "alias of itself", "remove the alias"),
        ("alpha: 1/2", "alpha: *a", 15, "undefined alias", "&name"),
        ("width: 6", "width: 2e9", 11, "the weights take 64.0 GB", "smaller"),
        ("objective:", "x-objective:", 1, "'objective' is missing", "add one"),
    ],
)
def test_one_fault_gives_one_line(old, new, line, cause, remedy, monkeypatch):
    memory = type("Memory", (), {"total": 16e9})
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    assert_one_fault(edited(MLP, old, new), line, cause, remedy)


def test_a_fault_in_a_body_or_an_equation_has_its_own_line():
    assert_one_fault(edited(SCAN, "[carry,", "[cary,"), 12, "nothing is named 'cary'", "'carry'")
    assert_one_fault(edited(SCAN, "mask: real", "mask: rael"), 2, "no input is named 'rael'", "'real'")
    assert_one_fault(edited(PENDULUM, "friction * omega", "frction * omega"), 13, "name 'frction'", "'friction'")


def test_every_fault_is_reported_in_one_pass():
    changes = ("damping: 1.0", "damping: 0", "op: flatten", "op: flaten", "op: relu", "op: relu, from: hiden")
    more = ("features: 3", "features: 0", "mean", "maen", "oracle: backprop", "name: again", "epochs", "epoch")
    places = [line.split(": ")[0] for line in faults_of(edited(MLP, *changes, *more))]
    assert places == [f"<spec>:{line}" for line in (8, 10, 12, 13, 14, 16, 19)]


def test_shapes_are_checked_beside_a_node_that_cannot_be_read():
    text = edited(MLP, "op: dense, features: width", "op: dens", RELU, "{op: reshape, from: image, shape: 5}")
    assert [line.split(": ")[0] for line in faults_of(text)] == ["<spec>:11", "<spec>:12"]


def doubling(levels, use):
    return "x-0: &a0 {k: v}\n" + "".join(f"x-{n + 1}: &a{n + 1} {use.format(f'*a{n}')}\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (doubling(50, "[{0}, {0}]"), "500,000 values"),
        (doubling(50, "{{<<: {0}, a: {0}, b: {0}}}"), "500,000 values"),
        (doubling(70, "[{0}]"), "64 levels"),
        ("a: " + "[" * 200_000, "64 levels"),
        ("- " * 200_000, "64 levels"),
        ("#" * 8_000_001, "8 MB"),
        ("nodes: [" + "relu, " * 10_001 + "]", "10,000 nodes"),
        (edited(MLP, RELU, "{op: expr, expr: " + "-" * 300 + "x}"), "200 levels"),
        (edited(MLP, RELU, "{op: expr, expr: x" + " + x" * 3000 + "}"), "10000 characters"),
    ],
    ids=lambda value: value[-14:],
)
def test_a_spec_past_a_limit_is_refused(text, limit):
    (line,) = faults_of(text)
    assert f"past the limit of {limit}" in line


def test_a_spec_that_is_wrong_throughout_stops_at_fifty_faults():
    assert len(faults_of("inputs: {x: }\nobjective: huber\nnodes:\n" + "- {op: relu, from: z}\n" * 500)) == 50


def test_long_chains_and_horizons_load():
    nodes = "- {op: dense, features: 4}\n- relu\n" * 500
    chain = mc.loads(f"inputs: {{x: {{shape: 4}}}}\nnodes:\n{nodes}objective: {{op: expr, expr: sum(x)}}")
    assert len(chain.placed) == 1000 and chain.last == "relu_500"
    assert mc.loads(PENDULUM, {"nodes.swing.length": 100_000}).weight_shapes()["swing"]["torque"].shape == (100_000,)


def test_files_that_hold_no_spec(tmp_path):
    for name, content, message in [
        ("absent", None, "absent: cannot read the spec"),
        ("empty", b"# nothing\n", "empty:1: the spec is empty"),
        ("latin", "name: a\n# café au lait".encode("latin-1"), "latin:2: this is not plain text.*UTF-8"),
    ]:
        if content:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(mc.SpecError, match=message):
            mc.load(tmp_path / name)


def test_paths_follow_the_spec_and_overrides_follow_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs" / "a.yaml").write_text(edited(MLP, "seed: 0", "start_from: old"))
    monkeypatch.chdir(tmp_path)
    for overrides, folder in [({}, tmp_path / "specs"), ({"data.path": "images", "train.start_from": "old"}, tmp_path)]:
        graph = mc.load("specs/a.yaml", overrides)
        assert graph.sections["data"].path == str(folder / "images")
        assert graph.sections["train"].start_from == folder / "old"
        assert_same_graph(graph, mc.loads(mc.dumps(graph)))


def test_inputs_are_inferred_from_the_data():
    graph = mc.loads("""
        nodes: [{op: dense, features: 1}]
        objective: {op: squared_error, target: y}
        data: {source: arrays, values: {x: [[1, 2, 3], [4, 5, 6]], y: [[1], [2]]}}
    """)
    assert {name: kind.shape for name, kind in graph.given.items()} == {"x": (3,), "y": (1,)}


def test_later_faults_get_their_lines():
    for graph, address, message in [
        (mc.loads(MLP), ("data", "path"), "<spec>:17: cause; remedy"),
        (mc.loads(MLP), ("nodes", "logits"), "<spec>:13: cause; remedy"),
        (mc.loads(MLP, {"data.path": "a"}), ("data", "path"), "--set data.path: cause; remedy"),
        (mc.loads(MLP), (), "cause; remedy"),
        (mc.Graph(), ("data", "path"), "cause; remedy"),
    ]:
        with pytest.raises(mc.SpecError) as caught, located(graph):
            raise mc.SpecError("cause", "remedy", *address)
        assert str(caught.value) == message


@pytest.mark.parametrize("name", SAMPLES)
def test_dumps_round_trips(name):
    graph = mc.loads(SAMPLES[name])
    again = mc.loads(mc.dumps(graph))
    assert_same_graph(graph, again)
    assert mc.dumps(again) == mc.dumps(graph)


def test_loading_leaves_the_backend_and_slow_libraries_alone():
    script = f"""
import sys, jax, moreau_compile as mc
for text in {list(SAMPLES.values())!r}:
    mc.loads(text)
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count("cpu"), sorted(sys.modules.keys() & {{"sklearn", "pyarrow", "matplotlib"}}))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "3 []"


@pytest.mark.parametrize(
    ("node_keys", "term_keys", "message"),
    [
        ("coefficient: 2", "", "'coefficient'; only a term of `objective` takes `coefficient`"),
        ("coeficient: 2", "", "'coeficient'; only a term of `objective` takes `coefficient`"),
        ("", "frozen: true", "'frozen'; only a node takes `frozen`"),
        ("activation: {op: relu, name: first}", "", "'name'; remove it"),
    ],
)
def test_a_misplaced_key_is_not_suggested_as_its_own_correction(node_keys, term_keys, message):
    text = f"inputs: {{x: {{shape: 2}}}}\nnodes: [{{op: dense, features: 1, {node_keys}}}]\n"
    with pytest.raises(mc.SpecError, match=message):
        mc.loads(f"{text}objective: {{op: squared_error, {term_keys}}}")
