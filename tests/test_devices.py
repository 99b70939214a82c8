"""Two devices, and two processes on 127.0.0.1, give the answer of one device."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import moreau_compile as mc
from moreau_compile.training import hosts

# The batches are short and odd; `ibp` factors the batch's side in one node and the features' side in the other.
SPEC = """
dtype: float64
data: {source: adding, length: 5, examples: 40, validation: 0.25}
rules: {weights: {rule: ibp, damping: 0.3}}
nodes:
  - flatten
  - {op: dense, features: 3}
  - batch_norm
  - tanh
  - {op: dropout, probability: 0.2}
  - {op: dense, features: 1}
objective: {op: squared_error, target: y}
optimizer: {learning_rate: 0.2, momentum: 0.5}
train: {epochs: 3, batch_size: 7, checkpoint_every: 4}
"""


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    (spec := tmp_path_factory.mktemp("devices") / "spec.yaml").write_text(SPEC)
    return mc.run(spec, out=spec.with_name("one"), report=False)


def launch(one, place, *each):
    """A process for each list of options, in a working folder of its own. Gives their statuses and messages."""
    command = [sys.executable, "-m", "moreau_compile", "run", one.folder.with_name("spec.yaml"), "--out", "run", "-q"]
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    processes = []
    try:
        for number, options in enumerate(each):
            (folder := place / str(number)).mkdir(exist_ok=True)
            whole = [*command, "--set", "train.devices=2", *options]
            processes.append(subprocess.Popen(whole, cwd=folder, env=direct, stderr=subprocess.PIPE, text=True))
        return [(process.communicate(timeout=120)[1], process.returncode)[::-1] for process in processes]
    finally:
        for process in processes:
            process.kill()


def two_hosts():
    if hosts._own_address()[0] != "127.0.0.1":
        pytest.skip("JAX would listen at the address of this machine's name, which is not 127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [["--coordinator", address, "--processes", "2", "--process-id", number] for number in "01"]


def assert_same(folder, one):
    other = mc.load_run(folder)
    for own, expected in zip(*(jax.tree.leaves((run.weights, run.buffers)) for run in (other, one)), strict=True):
        np.testing.assert_allclose(own, expected, rtol=0, atol=1e-8)
    for key in ("train_loss", "validation_loss", "validation_r2"):
        assert other.summary[key] == pytest.approx(one.summary[key], abs=1e-8)
    np.testing.assert_allclose(*([record["loss"] for record in run.metrics] for run in (other, one)), rtol=0, atol=1e-8)


def test_two_devices_match_one(one, tmp_path):
    ((status, message),) = launch(one, tmp_path, ["--no-report"])
    assert status == 0, message
    assert_same(tmp_path / "0" / "run", one)


def test_two_processes_match_one_device_and_the_first_alone_writes(one, tmp_path):
    outcomes = launch(one, tmp_path, *two_hosts())
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    assert_same(tmp_path / "0" / "run", one)
    assert (tmp_path / "0" / "run" / "report.html").exists()
    assert not list((tmp_path / "1").iterdir())

    # The folder is now taken. The first process refuses it, and the second must not be left waiting.
    first, second = launch(one, tmp_path, *two_hosts())
    assert (first[0], second[0]) == (2, 1) and "already holds a run" in first[1] and "another process" in second[1]


def test_processes_with_different_models_are_refused(one, tmp_path):
    first, second = two_hosts()
    outcomes = launch(one, tmp_path, first, [*second, "--set", "nodes.tanh.op=relu"])
    assert all(status == 2 and "the processes differ" in message for status, message in outcomes), outcomes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:1", 2, 2), "count from 0 to 1"),
        (("127.0.0.1:1", 2, 0), "--listen"),
    ],
)
def test_nothing_starts_unless_every_address_was_given(monkeypatch, arguments, message):
    monkeypatch.setattr(hosts, "_own_address", lambda: ("192.0.2.1", "eth0"))
    monkeypatch.setattr(jax.distributed, "initialize", pytest.fail)
    with pytest.raises(mc.SpecError, match=message):
        hosts.join_hosts(*arguments)
