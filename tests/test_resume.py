"""However a run is stopped, resuming it ends where an uninterrupted run does."""

import errno
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from kill_and_resume import SPEC, kill_and_resume, outcome

import moreau_compile as mc
from moreau_compile.runs import checkpoint
from moreau_compile.runs.interrupts import Interrupted
from moreau_compile.runs.recorder import Display
from moreau_compile.runs.run import run_with
from moreau_compile.training.trainer import Trainer, dataset_of

FIXTURE = Path(__file__).parent / "fixtures" / "format_1"
SHORT = {"train.steps": 60, "train.checkpoint_every": 11}


@pytest.fixture(scope="module")
def trainer():
    graph = mc.loads(SPEC)
    return Trainer(graph, dataset_of(graph))


class Watcher(Display):
    def __init__(self, signal_number=None):
        self.signal_number, self.said = signal_number, ""

    def say(self, message):
        self.said += message

    def advanced(self, step, steps, records):
        if self.signal_number and step >= 22:
            signal.raise_signal(self.signal_number)
            self.signal_number = None


def train(trainer, folder, changes=None, display=None):
    return run_with(trainer, mc.loads(SPEC, SHORT | (changes or {})), folder, True, display or Display())


@pytest.fixture(scope="module")
def whole(trainer, tmp_path_factory):
    return train(trainer, tmp_path_factory.mktemp("whole")).folder


def test_sigkill_loses_nothing(tmp_path, without_x64):
    assert [identical for _, identical in kill_and_resume(2, tmp_path)] == [True, True]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(trainer, whole, tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.raises(Interrupted, match=r"saved at step (2[3-9]|3[0-3])") as caught:
        train(trainer, tmp_path, display=Watcher(number))
    assert caught.value.signal_number == number and signal.getsignal(number) == handler
    with pytest.raises(mc.SpecError, match="has not finished"):
        mc.load_run(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 999}\n{"step": 10')
    train(trainer, tmp_path)
    assert outcome(tmp_path) == outcome(whole)


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(trainer, whole, tmp_path, monkeypatch):
    savez = np.savez

    def fill_up(file, **arrays):
        if arrays["state.step"] < 33:
            return savez(file, **arrays)
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(mc.RunError, match=r"cannot write .*checkpoint.npz: No space"):
        patch.setattr(checkpoint.np, "savez", fill_up)
        train(trainer, tmp_path)
    assert not list(tmp_path.glob(".*.partial"))
    train(trainer, tmp_path, display=(watcher := Watcher()))
    assert "from step 22" in watcher.said and outcome(tmp_path) == outcome(whole)


def test_a_finished_run_stays_as_it_is_and_changed_numbers_are_shown(trainer, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    train(trainer, folder)
    assert outcome(folder) == outcome(whole)
    run = train(trainer, folder, {"train.steps": 70, "optimizer.learning_rate.start": 0.5}, watcher := Watcher())
    assert "train.steps: 60 → 70" in watcher.said and "optimizer.learning_rate.start: 0.02 → 0.5" in watcher.said
    assert run.summary["steps"] == mc.load(folder / "spec.yaml").sections["train"].steps == 70


def test_an_earlier_ending_is_not_passed_off_as_that_of_a_resumed_run(trainer, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    with pytest.raises(Interrupted):
        train(trainer, folder, {"train.steps": 90}, Watcher(signal.SIGINT))
    with pytest.raises(mc.SpecError, match="has not finished"):
        mc.load_run(folder)
    train(trainer, folder, {"train.steps": 200, "optimizer.learning_rate.start": 1e9})
    with pytest.raises(mc.SpecError, match=r"failed; see the error in its summary\.json"):
        mc.load_run(folder)
    assert outcome(folder)[0] == outcome(whole)[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes.dropout.probability": 0.3}, r"the model changed \(nodes.dropout.probability: 0.2 → 0.3\)"),
        ({"data.examples": 91}, "because data .*changed"),
        ({"data.standardize": True}, "the preprocessing changed"),
        ({"train.seed": 1}, "train.seed: 0 → 1"),
        ({"optimizer.name": "sgd"}, "optimizer.name: 'adam' → 'sgd'"),
        ({"train.steps": 10}, "has taken 60 steps"),
    ],
)
def test_other_changes_are_shown_and_refused(whole, changes, message):
    before = {path: path.read_bytes() for path in whole.rglob("*.*")}
    with pytest.raises(mc.SpecError, match=message):
        mc.run(mc.loads(SPEC, SHORT | changes), out=whole, resume=True, report=False)
    assert before == {path: path.read_bytes() for path in whole.rglob("*.*")}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("summary.json", '"task"', '"tusk"'), ("preprocessing.json", '"deviation": [', '"deviation": [1,')],
)
def test_damage_that_would_change_predictions_is_named(tmp_path, name, old, new):
    path = shutil.copytree(FIXTURE / "run", tmp_path / "run") / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(mc.SpecError, match=f"{name} is damaged"):
        mc.load_run(path.parent)


@pytest.mark.parametrize("name", ["checkpoint.npz", "run.json", "metrics.jsonl"])
def test_a_damaged_file_is_named(trainer, whole, tmp_path, name):
    folder = shutil.copytree(whole, tmp_path / "run")
    (folder / name).write_bytes(b"\xff" + (whole / name).read_bytes()[9:])
    with pytest.raises(mc.SpecError, match=f"{name} is damaged"):
        train(trainer, folder)


def test_an_optimizer_with_a_key_resumes(tmp_path):
    changes = {
        "optimizer": {"name": "noisy_sgd", "learning_rate": 0.01, "key": 0},
        "nodes": ["flatten", {"op": "dense", "features": 1}],
    }
    graph = mc.loads(SPEC, changes)
    own = Trainer(graph, dataset_of(graph))
    train(own, tmp_path / "parts", changes | {"train.steps": 5})
    assert (
        outcome(train(own, tmp_path / "parts", changes).folder)[0]
        == outcome(train(own, tmp_path / "whole", changes).folder)[0]
    )


def test_a_folder_of_format_1_resumes_and_predicts(tmp_path):
    assert "path: ../fruit.csv" in (FIXTURE / "run" / "spec.yaml").read_text()
    folder = shutil.copytree(FIXTURE, tmp_path / "copy") / "run"
    table = folder.parent / "fruit.csv"
    predicted = mc.load_run(folder).predict(table)
    assert predicted["prediction"].tolist() == [line.split(",")[-1] for line in table.read_text().split()[1:]]
    resumed = mc.run(folder / "spec.yaml", {"train.steps": 12}, folder, resume=True, report=False)
    fresh = mc.run(folder / "spec.yaml", out=tmp_path / "fresh", report=False)
    assert [record["step"] for record in resumed.metrics] == list(range(1, 13))
    np.testing.assert_allclose(resumed.weights["logits"]["kernel"], fresh.weights["logits"]["kernel"], rtol=1e-10)
    (folder / "run.json").write_text('{"format": 2}')
    with pytest.raises(mc.SpecError, match="upgrade"):
        mc.load_run(folder)
