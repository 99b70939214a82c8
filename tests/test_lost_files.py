"""Run and sweep directories keep users' files and kept weights, and detect damaged and stale files."""

import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from test_resume import FIXTURE, Watcher

import moreau_compile as mc
from moreau_compile.runs import owned_files, sweep_results
from moreau_compile.runs.export import exported
from moreau_compile.runs.interrupts import Interrupted
from moreau_compile.runs.recorder import Display
from moreau_compile.runs.run import run_with
from moreau_compile.runs.start_from import list_source_files
from moreau_compile.runs.weights import read_tensors
from moreau_compile.training.trainer import Trainer, dataset_of

RATE = "optimizer.learning_rate"
SPEC = """\
dtype: float64
nodes: [{name: norm, op: batch_norm, epsilon: 0.001}, {name: fit, op: dense, features: 1}]
objective: {op: squared_error, target: y}
data: {source: csv, path: table.csv, target: y, validation: 0.25, standardize: true}
optimizer: {learning_rate: 0.01}
train: {steps: 4, batch_size: 6}
"""
BOWL = """\
dtype: float64
nodes: [{name: point, op: expr, expr: w, weights: {w: {init: 1}}}]
objective: {op: expr, expr: x**2 / 2}
train: {steps: 3}
"""
CHECKSUMMED_FILES = [
    "run.json", "spec.yaml", "preprocessing.json", "summary.json", "metrics.jsonl", "weights.safetensors",
    "buffers.safetensors",
]  # fmt: skip


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def flip_bit(path, index=-1, bit=0):
    content = bytearray(path.read_bytes())
    content[index] ^= 1 << bit
    path.write_bytes(content)


def assert_refused(function, message):
    """`function` raises `SpecError` and changes no file under the working directory."""
    before = read_tree(".")
    with pytest.raises(mc.SpecError, match=message):
        function()
    assert read_tree(".") == before


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A project with a finished run in `run`, and a function that resumes a copy without a new compile."""
    directory = tmp_path_factory.mktemp("template")
    (directory / "spec.yaml").write_text(SPEC)
    (directory / "bowl.yaml").write_text(BOWL)
    rows = np.random.default_rng(0).normal(size=(16, 3))
    np.savetxt(directory / "table.csv", rows, delimiter=",", header="a,b,y", comments="")
    graph = mc.load(directory / "spec.yaml")
    trainer = Trainer(graph, dataset_of(graph))
    run_with(trainer, graph, directory / "run", False, Display())

    def resume_run(step_count=8, display=None):
        graph = mc.load(directory / "spec.yaml", {"train.steps": step_count, "train.checkpoint_every": 4})
        return run_with(trainer, graph, Path("run"), True, display or Display())

    return directory, resume_run


@pytest.fixture(autouse=True)
def resume_run(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template[0], tmp_path / "project"))
    monkeypatch.setattr(sweep_results, "_save_pictures", lambda *_: None)
    return template[1]


@pytest.mark.parametrize("function", [mc.run, mc.sweep])
@pytest.mark.parametrize(
    "manifest", ['{"method": "grid"}', '{"format": 1}', '{"format": 7}', '{"files": {}}', "[]", ""]
)
def test_foreign_manifest_does_not_make_a_directory_resumable(function, manifest):
    Path("mine").mkdir()
    for name in ("results.csv", "report.html", "summary.json"):
        Path("mine", name).write_text("mine")
    Path("mine", f"{function.__name__}.json").write_text(manifest)
    assert_refused(lambda: function("bowl.yaml", out="mine", resume=True), "holds files that are not a")


@pytest.mark.parametrize("name", ["report.html", "summary.json", "weights.safetensors", "best/buffers.safetensors"])
def test_resumed_run_does_not_replace_a_users_file(resume_run, name):
    Path("run", name).write_text('{"mine": 1}')
    assert_refused(resume_run, f"{name} is damaged, edited or not written by this run")
    Path("run", name).rename("run/mine")
    assert resume_run().summary["steps"] == 8
    assert Path("run/mine").read_text() == '{"mine": 1}'


@pytest.mark.parametrize("name", ["results.csv", "curves.png", "report.html"])
def test_resumed_format_1_sweep_does_not_replace_a_users_file(name, without_x64):
    shutil.copytree(FIXTURE, "old")
    Path("old/sweep/.lock").touch()
    Path("old/sweep", name).write_text("mine")
    assert_refused(lambda: mc.sweep("old/sweep.yaml", out="old/sweep", resume=True), f"{name} is damaged, edited")


def test_resumed_sweep_does_not_replace_edited_results():
    mc.sweep("bowl.yaml", out="out")
    with Path("out/results.csv").open("a") as file:
        file.write("my notes\n")
    assert_refused(lambda: mc.sweep("bowl.yaml", out="out", resume=True), "results.csv is damaged, edited")


@pytest.mark.parametrize("keep_weights", [True, False])
def test_resumed_sweep_deletes_no_kept_weights(keep_weights):
    first = mc.sweep("bowl.yaml", {RATE: [0.1, 0.2]}, out="out", keep_weights=keep_weights)
    (first.best / "best").mkdir()
    (first.best / "best/notes.txt").write_text("mine")
    kept = read_tree("out/cells")
    assert sum(path.name == "weights.safetensors" for path in kept) == 1 + keep_weights
    # Every variant ties on `steps`, so the first one leads; and then a better variant is added.
    mc.sweep("bowl.yaml", {RATE: [0.1, 0.2]}, out="out", resume=True, rank="steps")
    last = mc.sweep("bowl.yaml", {RATE: [0.2, 0.5, 0.3]}, out="out", resume=True)
    assert kept.items() <= read_tree("out/cells").items()
    assert mc.load_run(first.best).weights["point"]["w"] == pytest.approx(0.8**3)
    assert mc.load_run(last.best).weights["point"]["w"] == pytest.approx(0.5**3)
    assert len(list(Path("out").rglob("weights.safetensors"))) == (4 if keep_weights else 2)


def test_sweep_does_not_reuse_a_run_that_was_resumed_with_other_settings():
    cell = mc.sweep("bowl.yaml", out="out").best
    mc.run(cell / "spec.yaml", {"train.steps": 9}, cell, resume=True, report=False)
    assert_refused(lambda: mc.sweep("bowl.yaml", out="out", resume=True), r"other settings .*train\.steps: 9 → 3")


def test_sweep_refuses_changed_data_and_accepts_moved_data():
    def resume_sweep(rate=0.01, **overrides):
        return mc.sweep("spec.yaml", {RATE: [rate]}, overrides=overrides, out="out", resume=True)

    expected, table = resume_sweep().results, Path("table.csv").read_text()
    for changed_table in (table + "1,2,3\n", table.replace("a,b,y", "a,y,b")):
        Path("table.csv").write_text(changed_table)
        assert_refused(resume_sweep, r"the data in .*table\.csv changed")
        assert_refused(lambda: resume_sweep(0.02), r"the data in .*table\.csv changed")
    Path("moved.csv").write_text(table)
    assert resume_sweep(**{"data.path": "moved.csv"}).results == expected


def test_format_1_sweep_refuses_changed_data(without_x64):
    shutil.copytree(FIXTURE, "old")
    Path("old/sweep/.lock").touch()
    Path("old/homes.csv").write_text("".join(Path("old/homes.csv").read_text().splitlines(keepends=True)[:-1]))
    assert_refused(lambda: mc.sweep("old/sweep.yaml", out="old/sweep", resume=True), r"homes\.csv changed")


def test_resume_archives_the_export_once_the_weights_change(resume_run):
    Path("run/model.jax").write_bytes(content := bytes(exported(mc.load_run("run")).serialize()))
    Path("run/model-outdated-1.jax").write_text("mine")
    resume_run(4)
    assert Path("run/model.jax").read_bytes() == content
    resume_run(8, watcher := Watcher())
    assert not Path("run/model.jax").exists() and "model-outdated-2.jax" in watcher.said
    assert Path("run/model-outdated-2.jax").read_bytes() == content
    Path("run/model.jax").write_text("mine")
    resume_run(12)
    assert Path("run/model.jax").read_text() == Path("run/model-outdated-1.jax").read_text() == "mine"


def test_start_from_refuses_the_stale_weights_of_an_unfinished_resume(resume_run):
    with pytest.raises(Interrupted):
        resume_run(90, Watcher(signal.SIGINT))
    assert_refused(lambda: list_source_files(Path("run")), "has not finished")
    assert len(list_source_files(Path("run/weights.safetensors"))) == 2


@pytest.mark.parametrize("name", CHECKSUMMED_FILES)
def test_flipped_bit_is_detected_or_changes_nothing_that_is_loaded(name):
    def load_contents():
        run = mc.load_run("run")
        model = mc.dumps(run.graph).partition("\ndata:")[0]
        return model, run.summary, run.metrics, run.preprocessing.to_json(), jax.device_get([run.weights, run.buffers])

    path, random, expected = Path("run", name), np.random.default_rng(0), load_contents()
    original, detected_count = path.read_bytes(), 0
    for _ in range(12):
        flip_bit(path, random.integers(len(original)), random.integers(8))
        try:
            np.testing.assert_equal(load_contents(), expected)
        except mc.SpecError as error:
            assert name in str(error)
            detected_count += 1
        path.write_bytes(original)
    assert detected_count >= 6


def test_spec_may_be_edited_in_place_but_not_its_model():
    text = Path("run/spec.yaml").read_text()
    Path("run/spec.yaml").write_text("# A comment\n" + text.replace("steps: 4", "steps: 5").replace("table.", "other."))
    assert mc.load_run("run").graph.sections["train"].steps == 5
    Path("run/spec.yaml").write_text(text.replace("0.001", "0.003"))
    assert_refused(lambda: mc.load_run("run"), "spec.yaml is damaged")
    Path("run/spec.yaml").unlink()
    assert_refused(lambda: mc.run("spec.yaml", out="run", resume=True), "spec.yaml does not exist")


def test_weights_of_another_step_are_detected(resume_run):
    earlier = Path("run/weights.safetensors").read_bytes()
    resume_run()
    Path("run/weights.safetensors").write_bytes(earlier)
    assert_refused(lambda: mc.load_run("run"), "weights.safetensors is damaged")


@pytest.mark.parametrize("source", ["run", "run/best", "run/weights.safetensors", "run/best/weights.safetensors"])
@pytest.mark.parametrize("name", ["weights.safetensors", "buffers.safetensors"])
def test_start_from_detects_a_flipped_bit(source, name):
    flip_bit(path := Path(source.removesuffix("/weights.safetensors"), name))
    assert_refused(lambda: list_source_files(Path(source)), f"{name} is damaged")
    copy = path.copy("copy.safetensors")
    assert_refused(lambda: read_tensors(copy), "copy.safetensors is damaged")


def test_resume_detects_a_changed_digit_in_the_records(resume_run):
    text = Path("run/metrics.jsonl").read_text()
    Path("run/metrics.jsonl").write_text(text.replace('"step": 2', '"step": 3'))
    assert_refused(resume_run, "metrics.jsonl is damaged")


def test_failure_at_any_write_leaves_a_resumable_run(resume_run, monkeypatch):
    shutil.copytree("run", "start")
    names, write, failing_index = [], owned_files.write, None

    def write_or_fail(path, content):
        if len(names) == failing_index:
            raise mc.RunError("disk full")
        names.append(path.name)
        write(path, content)

    monkeypatch.setattr(owned_files, "write", write_or_fail)
    expected = resume_run().weights
    assert {"run.json", "weights.safetensors", "summary.json"} <= set(names)
    for index in range(len(names)):
        shutil.rmtree("run")
        shutil.copytree("start", "run")
        names, failing_index = [], index
        with pytest.raises(mc.RunError, match="disk full"):
            resume_run()
        failing_index = None
        np.testing.assert_equal(jax.device_get(resume_run().weights), jax.device_get(expected))
        assert all(len(checksums) == 1 for checksums in json.loads(Path("run/run.json").read_text())["files"].values())
