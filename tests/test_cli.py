"""The commands, as a user types them."""

import json
import os
import subprocess
import sys
from compression import zstd
from contextlib import suppress
from pathlib import Path

import jax
import pytest
from typer.testing import CliRunner

import moreau_compile as mc
from moreau_compile.cli import compile_cache
from moreau_compile.cli.app import app
from moreau_compile.runs import sweep_results

SPEC = """\
name: line
dtype: float64
nodes:
  - {name: fit, op: dense, features: 1}
objective: {op: squared_error, target: y}
data: {source: csv, path: ../line.csv, target: y}
optimizer: {learning_rate: 0.1}
train: {steps: 4}
"""
PLUGIN = """
import moreau_compile as mc

@mc.register("cli_double")
class Double(mc.Op):
    def forward(self, weights, inputs, context):
        return 2 * inputs[0]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The cache is a setting of the whole process, so only subprocesses use it here.
    monkeypatch.setenv("MOREAU_COMPILE_CACHE", "0")
    monkeypatch.setenv("MOREAU_COMPILE_REPORT", "0")
    Path("specs").mkdir()
    Path("specs/line.yaml").write_text(SPEC)
    Path("line.csv").write_text("x,y\n0.5,2\n-1,-1\n2,5\n0.25,1.5\n")


def call(command, status=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_a_whole_day(without_x64):
    assert "ok (1 node, 2 weights, 4 steps over 4 training rows)" in call("check specs/line.yaml --data").stdout
    assert "saved in runs/line-1" in call("run specs/line.yaml --report").stdout
    assert Path("runs/line-1/report.html").exists()
    resumed = call("run specs/line.yaml --resume --set train.steps=400")
    assert "train.steps: 4 → 400" in resumed.stderr and "completed 400 steps" in resumed.stdout
    header, *cells = call("predict runs/line-1 line.csv").stdout.split()
    assert header == "prediction" and list(map(float, cells)) == pytest.approx([2, -1, 5, 1.5])

    assert "line.csv exists" in call("predict runs/line-1 line.csv --out line.csv", 2).stderr
    call("predict runs/line-1 line.csv --out answers.csv")
    assert Path("answers.csv").read_text().split() == [header, *cells]
    Path("runs/line-1/model.jax").write_text("mine")
    assert "model.jax exists" in call("export runs/line-1", 2).stderr
    assert Path("runs/line-1/model.jax").read_text() == "mine"
    for option in ("--force", ""):
        assert "float64[rows,1]" in call(f"export runs/line-1 {option}").stdout
    assert jax.export.deserialize(bytearray(Path("runs/line-1/model.jax").read_bytes())).in_avals[0].ndim == 2


def test_explain_and_schema_know_a_plugin():
    Path("own.py").write_text(PLUGIN)
    Path("specs/line.yaml").write_text(SPEC.replace("objective:", "  - cli_double\nobjective:"))
    shown = call("explain specs/line.yaml --plugin own.py --batch-size 7").stdout
    assert shown == mc.compile(mc.load("specs/line.yaml")).explain(batch_size=7) + "\n"
    assert "cli_double" in json.dumps(json.loads(call("schema --plugin own.py").stdout))


def test_divergence_is_status_1():
    assert "diverged at step 2" in call("run specs/line.yaml --set optimizer.learning_rate=1e9", 1).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check missing.yaml", "missing.yaml: cannot read the spec"),
        ("check specs", "cannot read the spec"),
        ("check specs/line.yaml --set train.epoch=2", "did you mean 'epochs'"),
        ("check specs/line.yaml --set train", "write key=value"),
        ("check specs/line.yaml --plugin missing.py", "not a Python file"),
        ("run specs/line.yaml --set train.patience=1", "--set train.patience: there are no validation rows"),
        ("run specs/line.yaml --set alpha=auto --set train.batch_size=2", "raise batch_size from 2 to 4"),
        ("run specs/line.yaml --set data.path=missing.csv", "missing.csv"),
        ("run specs/line.yaml --out specs", "holds files that are not a run's"),
        ("run specs/line.yaml --resume", "no runs/line-… to resume"),
        ("run specs/line.yaml --processes 2", "give all three"),
        ("run", "Missing argument"),
        ("predict specs line.csv", "not a run folder"),
        ("export nowhere", "not a run folder"),
    ],
)
def test_bad_input_is_status_2(command, message):
    assert message in call(command, 2).stderr
    assert not Path("runs").exists()


def test_help_imports_no_jax():
    script = "import sys; sys.modules['jax'] = sys.modules['numpy'] = None; import moreau_compile.__main__"
    shown = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True)
    assert "predict" in shown.stdout


def test_a_damaged_or_unusable_cache_changes_nothing(tmp_path):
    def weights(out, cache):
        environment = os.environ | {"MOREAU_COMPILE_CACHE": "1", "XDG_CACHE_HOME": str(cache)}
        command = [sys.executable, "-m", "moreau_compile", "run", "specs/line.yaml", "-q", "--out", out]
        assert subprocess.run(command, env=environment, capture_output=True, check=True).stderr == b""
        return Path(out, "weights.safetensors").read_bytes()

    first = weights("first", tmp_path)
    entries = list(Path("moreau-compile").glob("*-cache"))
    assert entries
    for entry in entries:
        content = bytearray(entry.read_bytes())
        # A frame has a checksum if this bit of its header is set.
        assert content[4] & 0b100
        content[len(content) // 2] ^= 1
        entry.write_bytes(content)
    assert weights("damaged", tmp_path) == weights("unusable", tmp_path / "line.csv") == first
    assert all(zstd.decompress(entry.read_bytes()) for entry in Path("moreau-compile").glob("*-cache"))


def test_no_flipped_bit_changes_a_cache_entry_undetected():
    expected = bytes(range(256)) + b"executable" * 20
    (entry := Path("jit_f-cache")).write_bytes(zstd.compress(expected))
    compile_cache.add_checksums([entry])
    frame = entry.read_bytes()
    assert zstd.decompress(frame) == expected
    for bit in range(8 * len(frame)):
        with suppress(zstd.ZstdError):
            assert zstd.decompress((int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame))) == expected


def test_cache_entries_without_a_checksum_are_deleted_at_first_use_and_after_a_kill(tmp_path):
    def write_entry(name):
        (entry := tmp_path / f"{name}-cache").write_bytes(zstd.compress(b"executable"))
        return entry

    compile_cache.add_checksums([valid := write_entry("valid"), expired := write_entry("expired")])
    os.utime(expired, (0, 0))
    for name in ("old_release", "killed"):
        write_entry(name)
        compile_cache.prune_entries(tmp_path)
        assert list(tmp_path.glob("*-cache")) == [valid]
        (tmp_path / compile_cache.PENDING_MARKER).touch()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("explain specs/line.yaml --set rules.weights=ibp --set nodes.fit.name=φ", r"\u03c6"),
        ("run specs/line.yaml --out φ", r"saved in \u03c6"),
        ("sweep specs/line.yaml --until loss=1", r"loss \u2264 1"),
        ("init φ.yaml", r"wrote \u03c6.yaml"),
    ],
)
def test_characters_that_the_output_encoding_lacks_are_escaped(command, expected, monkeypatch):
    monkeypatch.setattr(sweep_results, "_save_pictures", lambda *_: None)
    result = CliRunner(charset="cp1252").invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0 and expected in result.stdout
