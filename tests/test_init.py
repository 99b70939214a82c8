"""Starter specs."""

import shlex
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import moreau_compile as mc
from moreau_compile.cli.app import app
from moreau_compile.cli.init import _create_file
from moreau_compile.training.trainer import dataset_of


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (
        f"h{n};{['Lyon', 'Metz'][n % 2]};{'' if n == 3 else f'{n * n % 17},5'};{n % 3 + 1};{n}1,25;7" for n in range(30)
    )
    Path("my homes.csv").write_text(
        "\n".join(["home_id;<b>x</b>, #1;null;=1+1;Price: €;same", *rows]), encoding="utf-8"
    )


def init(options="", status=0):
    result = CliRunner().invoke(app, ["init", *shlex.split(options)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize(
    ("template", "key", "low", "high"), [("", "test_accuracy", 0.96, 1), ("--template control", "train_loss", 0, 0.004)]
)
def test_a_starter_trains_well_as_it_is(template, key, low, high):
    init(template)
    assert low < mc.run("spec.yaml", report=False).summary[key] <= high


@pytest.mark.parametrize(("template", "shape"), [("images", (8, 8, 1)), ("Sequences", (30, 6))])
def test_the_other_templates_fit_their_data(template, shape):
    init(f"--template {template}")
    features, _ = dataset_of(mc.load("spec.yaml")).validation.take([0]).values()
    assert features.shape == (1, *shape)


@pytest.mark.parametrize(
    ("options", "loss", "outputs"),
    [
        ("--target 'price: €'", "squared_error", 1),
        ("--target =1+1", "cross_entropy", 3),
        ("--target =1+1 --template regression", "squared_error", 1),
    ],
)
def test_a_table_with_odd_names_gives_a_spec_that_names_its_columns(options, loss, outputs):
    Path("specs").mkdir()
    init(f"specs/a.yaml --data 'my homes.csv' {options}")
    graph = mc.load("specs/a.yaml")
    source = graph.sections["data"]
    assert (source.id, source.categorical, source.missing) == (("home_id",), ("<b>x</b>, #1",), "median")
    assert (graph.terms["objective"].declaration.op.label, graph.type_of("output").shape) == (loss, (outputs,))
    assert dataset_of(graph).train.arrays()["features"].shape[1] == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("'my homes.csv'", "exists"),
        ("nowhere/a.yaml", "cannot write"),
        ("--data 'my homes.csv'", "--target"),
        ("--target y", "--data"),
        ("--data gone.csv --target y", "gone.csv"),
        ("--data 'my homes.csv' --target sane", "sane"),
        ("--data 'my homes.csv' --target same", "the same in every row"),
        ("--data 'my homes.csv' --target 'Price: €' --template classification", "quantities"),
        ("--data .", "no IDX images"),
        ("--template contrl", "did you mean 'control'"),
        ("--template control --data 'my homes.csv'", "takes no --data"),
        ("--template images --data 'my homes.csv'", "not a directory"),
    ],
)
def test_bad_input_writes_nothing(options, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in init(options, status=2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def init_table(options="", **columns):
    """Run `init` on 40 rows with the target `y`, and return the `data` section, the dataset and the output."""
    columns = {"a": np.random.default_rng(0).normal(size=40), "y": np.arange(40) % 2} | columns
    rows = zip(*(np.resize(column, 40) for column in columns.values()), strict=True)
    Path("a.csv").write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]))
    output = init(f"--data a.csv --target y {options}")
    graph = mc.load("spec.yaml")
    return graph.sections["data"], dataset_of(graph), output


def test_numbers_with_a_word_are_categories():
    _, data, _ = init_table(doors=["2", "3", "4", "more"])
    assert data.preprocessing.columns[1].levels == ["2", "3", "4", "more"]


def test_integers_with_leading_zeros_are_categories():
    assert init_table(code=["01234", "10001"])[1].preprocessing.columns[1].levels == ["01234", "10001"]


def test_codes_that_are_not_all_numbers_are_left_out_with_a_note():
    source, _, output = init_table(ticket=[f"A/5 {21171 + n}" if n % 4 == 2 else 113803 + 7 * n for n in range(40)])
    assert (source.id, source.features) == (("ticket",), ("a",))
    assert "row 4, column 'ticket': 'A/5 21173' is not a number" in output


@pytest.mark.parametrize("labels", [["<=50K", ">50K"], ["2", "more"], ["01234", "02139"]])
def test_labels_with_digits_are_classes(labels):
    assert init_table(y=labels)[1].preprocessing.classes == labels


def test_series_with_dates_is_split_by_time():
    source, data, _ = init_table(
        born=np.datetime64("1990-01-01") + (np.arange(40) * 7 % 40).astype("m8[D]"),
        day=np.datetime64("2024-03-01") - np.arange(40).astype("m8[D]"),
    )
    assert (source.time, data.test.rows.tolist(), data.validation.rows.tolist()) == (
        "day",
        [*range(6)],
        [*range(6, 12)],
    )


@pytest.mark.parametrize("date_format", ["%Y%m%d", "%d/%m/%y", "%m/%d/%y", "%d-%m-%y", "%y-%m-%d"])
def test_compact_dates_and_two_digit_years_are_split_by_time(date_format):
    days = (np.datetime64("1999-12-01") + np.arange(40).astype("m8[D]")).tolist()
    source, data, _ = init_table(sold=np.array([day.strftime(date_format) for day in days]))
    assert (source.time, data.test.rows.tolist()) == ("sold", [*range(34, 40)])


def test_keys_for_reading_are_passed_with_set():
    Path("a.csv").write_bytes("".join(f"{n * n % 7}.5,{['thé', 'café'][n % 2]}\n" for n in range(20)).encode("cp1252"))
    assert "--set data.encoding=" in init("--data a.csv --target y", status=2)
    assert "--set data.columns=" in init("--data a.csv --target thé --set data.encoding=cp1252", status=2)
    init("--data a.csv --target y --set data.encoding=cp1252 --set data.columns=[a,y]")
    assert dataset_of(mc.load("spec.yaml")).preprocessing.classes == ["café", "thé"]


@contextmanager
def limit_file_size(size):
    """Writes past `size` bytes fail, as they do on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_full_disk_leaves_no_spec():
    with pytest.raises(mc.RunError, match=r"cannot write spec.yaml"), limit_file_size(10):
        _create_file(Path("spec.yaml"), "name: longer than the limit")
    assert not Path("spec.yaml").exists()
