"""A damaged run folder gives a result or a clear error. FUZZ=30 makes the search 30 times as long."""

import json
import shutil
from contextlib import suppress
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_resume import FIXTURE
from test_spec_fuzz import seeded

import moreau_compile as mc
from moreau_compile.runs.recorder import Display
from moreau_compile.runs.run import run_with
from moreau_compile.training.trainer import Trainer, dataset_of

FILES = {path.name: path.read_bytes() for path in sorted((FIXTURE / "run").glob("*.*"))}
VALUES = st.sampled_from([None, True, -1, 0, 2, 0.5, 1e300, "", "x", [], [1], ["x"], {}, {"x": 1}])


def places(value):
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [(key, *rest) for key, part in parts for rest in [(), *places(part)]]


@st.composite
def other_bytes(draw):
    name = draw(st.sampled_from(list(FILES)))
    start, removed = draw(st.integers(0, len(FILES[name]))), draw(st.integers(0, 4) | st.just(10**4))
    added = draw(st.binary(max_size=4) | st.sampled_from([b"0", b"-", b"\n", b'"']))
    return name, draw(st.just(FILES[name][:start] + added + FILES[name][start + removed :]) | st.none())


@st.composite
def other_values(draw):
    """Still JSON, with one entry replaced or removed."""
    name = draw(st.sampled_from([name for name in FILES if ".json" in name]))
    documents = list(map(json.loads, FILES[name].splitlines() if name.endswith("l") else [FILES[name]]))
    *path, key = draw(st.sampled_from(places(documents)))
    holder = reduce(getitem, path, documents)
    holder[key] = draw(VALUES)
    if draw(st.booleans()):
        del holder[key]
    return name, "".join(f"{json.dumps(document)}\n" for document in documents).encode()


@pytest.mark.parametrize("damages", [other_bytes, other_values])
def test_predicting_and_resuming(tmp_path, damages):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy") / "run"
    table, graph = folder.with_name("fruit.csv"), mc.load(folder / "spec.yaml", {"train.steps": 8})
    trainer, expected = Trainer(graph, dataset_of(graph)), mc.load_run(folder).predict(table)
    whole = run_with(trainer, graph, tmp_path / "whole", False, Display()).weights["logits"]["kernel"]

    @settings(seeded, max_examples=seeded.max_examples // 2)
    @given(damages())
    def use(damage):
        for name, content in (FILES | dict([damage])).items():
            (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
        with suppress(mc.SpecError):
            predicted = mc.load_run(folder).predict(table)
            # Release 0.1.0 stored no checksum for these two.
            if damage[0] not in ("spec.yaml", "weights.safetensors"):
                np.testing.assert_equal(predicted, expected)
        with suppress(mc.SpecError):
            resumed = run_with(trainer, graph, folder, True, Display())
            np.testing.assert_allclose(resumed.weights["logits"]["kernel"], whole, rtol=1e-10)
        (folder / damage[0]).touch()

    use()
