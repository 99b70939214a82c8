"""The schema and the pages that describe specs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator
from spec_samples import MLP, RESIDUAL, SAMPLES, SCAN, edited

import moreau_compile as mc
from moreau_compile.settings import Positive
from moreau_compile.spec.schema import json_schema

ROOT = Path(__file__).parent.parent
GUIDE = re.findall(r"```yaml\n(name:.*?)```", (ROOT / "docs/spec.md").read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json.loads(json.dumps(json_schema(), allow_nan=False)))


def test_the_schema_accepts_good_specs(validator):
    shipped = [path.read_text(encoding="utf-8") for path in ROOT.glob("specs/*.yaml")]
    written = [mc.dumps(mc.loads(text)) for text in SAMPLES.values()]
    for text in [*SAMPLES.values(), *GUIDE, *shipped, *written, edited(MLP, "ibp", "IBP", "dense", "Dense")]:
        validator.validate(yaml.safe_load(text))


def test_the_schema_refuses_mistakes(validator):
    for text, old, new in [
        (MLP, "features: 3", "featurs: 3"),
        (MLP, "features: 3", "features: 3, activation: softmax"),
        (MLP, "rule: ibp", "rule: mbp"),
        (MLP, "source: idx", "source: mnist"),
        (MLP, "epochs", "epoch"),
        (MLP, "objective:", "objectve:"),
        (SCAN, "init: orthogonal", "inti: orthogonal"),
        (RESIDUAL, "parameters", "paramters"),
    ]:
        assert not validator.is_valid(yaml.safe_load(edited(text, old, new))), new


def test_a_registered_op_is_in_the_schema(monkeypatch):
    class Gain(mc.Op):
        factor: Positive = 2.0

    monkeypatch.setitem(mc.ops.OPS, "gain", Gain)
    validator = Draft202012Validator(json_schema())
    for key, valid in [("factor", True), ("factr", False)]:
        assert validator.is_valid({"nodes": [{"op": "gain", key: "1/2"}], "objective": "huber"}) is valid


def test_the_specs_in_the_guide_load():
    assert len([mc.loads(text) for text in GUIDE]) >= 3


def test_the_reference_is_current(tmp_path):
    """In a process of its own, where no other test has registered anything."""
    subprocess.run([sys.executable, "-m", "moreau_compile.spec.reference", tmp_path / "page.md"], check=True)
    current = (tmp_path / "page.md").read_text(encoding="utf-8") == (ROOT / "docs/spec-reference.md").read_text("utf-8")
    assert current, "run python -m moreau_compile.spec.reference"
