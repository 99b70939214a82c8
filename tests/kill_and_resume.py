"""Kills a run with SIGKILL at random moments, and checks that each resumes to the uninterrupted result.

python tests/kill_and_resume.py 20
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import moreau_compile as mc
from moreau_compile.runs.folder import read_records
from moreau_compile.runs.recorder import Display
from moreau_compile.runs.run import run_with
from moreau_compile.training.trainer import Trainer, dataset_of

# It saves so often that most of its time goes into saving.
SPEC = """
data: {source: adding, length: 4, examples: 90, validation: 0.2}
nodes: [flatten, {op: dense, features: 8, activation: tanh}, {op: dropout, probability: 0.2}, {op: dense, features: 1}]
objective: {op: squared_error, target: y}
optimizer: {name: adam, learning_rate: {schedule: cosine, start: 0.02}}
train: {steps: 300, batch_size: 16, checkpoint_every: 2, log_every: 7}
"""


def outcome(folder):
    records = [record | {"seconds": None} for record in read_records(folder)]
    return (folder / "weights.safetensors").read_bytes(), (folder / "best/weights.safetensors").read_bytes(), records


def start(spec, folder):
    """A process that has begun to write its folder."""
    command = [sys.executable, "-m", "moreau_compile", "run", str(spec), "--out", str(folder), "-q", "--no-report"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None and not (folder / "checkpoint.npz").exists():
        time.sleep(0.002)
    return process


def kill_and_resume(count, place, seed=0):
    """For each kill: whether it fell inside a save, and whether the resumed run ended as the whole one did."""
    (spec := place / "spec.yaml").write_text(SPEC)
    graph = mc.load(spec)
    trainer = Trainer(graph, dataset_of(graph))
    seconds = run_with(trainer, graph, place / "whole", False, Display()).summary["train_seconds"]
    moments, attempts = random.Random(seed), 0
    while count:
        process = start(spec, folder := place / f"killed-{(attempts := attempts + 1)}")
        time.sleep(moments.uniform(0, seconds))
        process.kill()
        if process.wait() == 0:
            seconds /= 2
            continue
        assert process.returncode < 0, "the run failed before it was killed"
        in_a_save, count = any(folder.glob(".*.partial")), count - 1
        run_with(trainer, graph, folder, True, Display())
        yield in_a_save, outcome(folder) == outcome(place / "whole")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        saves, identical = zip(*kill_and_resume(int(sys.argv[1]), Path(temporary)), strict=True)
    print(f"{len(saves)} kills, {sum(saves)} of them during a save; {sum(identical)} resumed to identical results")
    sys.exit(not all(identical))
