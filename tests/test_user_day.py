"""A newcomer with a table, who types the commands of docs/sweeps.md."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets, linear_model, metrics
from typer.testing import CliRunner

import moreau_compile as mc
from moreau_compile.cli.app import app
from moreau_compile.training.trainer import dataset_of


def call(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0 and "fail" not in result.stderr and "cannot" not in result.stderr, result.output
    return result.stdout


@pytest.mark.parametrize("name", ["wine", "diabetes"])
def test_a_table_goes_through_init_run_sweep_and_predict(name, tmp_path, monkeypatch, without_x64):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOREAU_COMPILE_CACHE", "0")
    table = datasets.load_wine() if name == "wine" else datasets.load_diabetes(scaled=False)
    answers = table.target_names[table.target] if name == "wine" else table.target
    with open("table.csv", "w", newline="") as file:
        rows = ([*row, answer] for row, answer in zip(table.data.tolist(), answers.tolist(), strict=True))
        csv.writer(file).writerows([[*table.feature_names, "answer"], *rows])

    call("init --data table.csv --target answer")
    call("run spec.yaml --out first")
    summary = json.loads(Path("first/summary.json").read_text())
    assert "Angle to the true gradient" in Path("first/report.html").read_text(encoding="utf-8")
    shown = call("sweep spec.yaml --vary optimizer.learning_rate.start=0.03,0.3 --seeds 2")
    assert shown.startswith("ranked by validation_loss")
    best = re.search(r"the best run is (\S+)", shown)[1]
    predicted = [row[0] for row in csv.reader(io.StringIO(call(f"predict {best} table.csv")))][1:]

    if name == "wine":
        assert summary["test_accuracy"] > 0.9 and np.mean(answers == predicted) > 0.97
        return
    # A linear model is hard to beat on this table, so the starter should come close to one.
    data = dataset_of(mc.load("spec.yaml"))
    ridge = linear_model.RidgeCV().fit(*data.train.arrays().values())
    assert summary["test_r2"] > ridge.score(*data.test.arrays().values()) - 0.1
    assert metrics.r2_score(answers, np.array(predicted, float)) > 0.45
