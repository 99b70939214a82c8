"""`check` rejects the settings that `run` rejects, without reading the data."""

import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from moreau_compile.cli.app import app

SPEC = """\
inputs: {x: {shape: [2]}, y: {shape: [1]}}
nodes: [batch_norm, {op: dense, features: 1}]
objective: {op: squared_error, target: y}
data: {source: csv, path: absent.csv, target: y}
optimizer: {name: sgd, learning_rate: 0.1}
"""


def run_check(directory, assignments):
    (path := directory / "spec.yaml").write_text(SPEC)
    return CliRunner().invoke(app, ["check", str(path), *(f"--set={assignment}" for assignment in assignments)])


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["alpha=auto", "optimizer.name=adam"], "spec.yaml:5: `alpha: auto`"),
        (["train.tol=1e-3", "data.flip=true"], "remove `flip` and `crop`"),
        (["train.batch_size=1"], "one value per channel"),
        (["train.start_from=absent.safetensors"], "absent.safetensors"),
        (["train.patience=2"], "no validation rows"),
        (["train.monitor=accuracy"], "this model has no accuracy"),
        (["oracle={name: direct, linear_solver: riccati}"], "linear_solver"),
    ],
)
def test_conflicting_settings_exit_with_status_2(tmp_path, assignments, message):
    result = run_check(tmp_path, assignments)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize(
    "assignments",
    [
        ["alpha=auto"],
        ["train.batch_size=1", "nodes.batch_norm.frozen=true"],
        ["train.batch_size=1", "inputs.x.shape=[3, 2]", "inputs.y.shape=[3, 1]"],
        ["train.patience=2", "data.validation=0.1", "train.monitor=r2"],
        ["train.patience=2", "data={source: npz, path: absent.npz}"],
        ["train.monitor=accuracy", "inputs.y.shape=[3]", "nodes.dense.features=3"],
    ],
)
def test_settings_that_some_data_can_satisfy_pass(tmp_path, assignments):
    assert run_check(tmp_path, assignments).exit_code == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_full_standard_output_exits_with_status_1_and_no_traceback():
    with open("/dev/full", "w") as output:
        command = [sys.executable, "-m", "moreau_compile", "schema"]
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "cannot write the output: No space left on device; free some space\n"
