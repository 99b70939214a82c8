"""Equal rows stay in one split, and rows that an earlier run trained on stay out of the held-out splits."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_data import dense, load
from test_format_1 import FIXTURES

import moreau_compile as mc
from moreau_compile.data import Arrays, Csv, History
from moreau_compile.runs.history import adapt_inputs, load_history, load_run_dataset, validate_outputs

SPEC = """
dtype: float64
nodes: [{name: hidden, op: dense, features: 2}, {name: logits, op: dense, features: 3}]
objective: {op: cross_entropy, target: y}
data: {source: csv, path: first.csv, target: y, validation: 0.1, test: 0.2}
train: {steps: 1}
"""
RANDOM = np.random.default_rng(0)
COLUMNS = {
    "a": RANDOM.normal(size=550),
    "b": RANDOM.normal(size=550),
    "town": RANDOM.choice(["Lyon", "Nice"], 550),
    "y": RANDOM.choice(["cat", "dog", "fox"], 550),
}


def write_table(path, rows=slice(None), names=tuple(COLUMNS), **replaced):
    columns = {name: np.asarray(replaced.get(name, COLUMNS.get(name)))[rows].tolist() for name in names}
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([names, *zip(*columns.values(), strict=True)])
    return path


def get_held_out_rows(dataset):
    return np.concatenate([split.rows for split in (dataset.validation, dataset.test) if split])


def split_by_seed(row_count, fraction):
    return sorted(np.random.RandomState(0).permutation(row_count)[: round(fraction * row_count)])


@pytest.mark.parametrize("copies", [2, 4, 20])
@pytest.mark.parametrize("form", ["table", "floats", "bytes"])
def test_equal_rows_stay_in_one_split(tmp_path, form, copies):
    origins = np.random.default_rng(1).permutation(100 * copies) // copies
    keys = {"test": 0.2, "validation": 0.1}
    if form == "table":
        source = Csv(path=write_table(tmp_path / "a.csv", origins), target="y", **keys)
    else:
        x = np.random.default_rng(2).integers(0, 256, (100, 5, 5)).astype(float if form == "floats" else np.uint8)
        source = Arrays(values={"x": x[origins], "y": COLUMNS["y"][origins]}, **keys)
    data = load(source, ["flatten", dense(3)])
    assert [len({*origins[split.rows]}) for split in (data.train, data.validation, data.test)] == [70, 10, 20]


@pytest.mark.parametrize(
    "case",
    ["distinct", "parity", "noisy labels", "sparse noisy labels", "continuous target", "many categories", "one-hot"],
)
def test_distinct_rows_and_discrete_data_are_split_by_the_seed_alone(tmp_path, case):
    random = np.random.default_rng(3)
    bits = random.integers(0, 2, (1000, 9 if case == "sparse noisy labels" else 3))
    x, y = random.normal(size=bits.shape) if case == "distinct" else bits, bits.sum(1) % 2
    y = random.integers(0, 2, 1000) if "noisy" in case else random.normal(size=1000) if "target" in case else y
    x = np.eye(40)[random.integers(0, 40, 1000)] if case == "one-hot" else x
    source = Arrays(values={"x": x, "y": y}, test=0.2)
    if case == "many categories":
        codes = random.integers(0, 100, 1000)
        path = write_table(tmp_path / "a.csv", names=("town", "y"), town=[f"t{code}" for code in codes], y=codes % 2)
        source = Csv(path=path, target="y", categorical="town", test=0.2)
    assert load(source, [dense(1)], "squared_error").test.rows.tolist() == split_by_seed(1000, 0.2)


@pytest.mark.parametrize("copies", [2, 4, 10])
@pytest.mark.parametrize("case", ["noisy labels", "noisy target", "categories", "ratings", "bits", "one measurement"])
def test_copies_stay_in_one_split_whatever_their_values_targets_and_ids(tmp_path, case, copies):
    random = np.random.default_rng(5)
    origins = random.permutation(300 * copies)[: 280 * copies] // copies
    features = {
        "categories": random.choice(["red", "green", "blue", "grey"], (6, 300)),
        "ratings": random.integers(1, 6, (8, 300)),
        "bits": random.integers(0, 2, (12, 300)),
        "one measurement": random.normal(size=(1, 300)),
    }.get(case, random.normal(size=(3, 300)))
    y = random.integers(0, 2, 300)[origins] ^ (random.random(len(origins)) < 0.2)
    columns = {f"x{index}": values[origins] for index, values in enumerate(features)}
    columns |= {"id": np.arange(len(y)), "y": y + random.normal(size=len(y)) * (case == "noisy target")}
    path = write_table(tmp_path / "a.csv", names=tuple(columns), **columns)
    data = load(Csv(path=path, target="y", test=0.2), [dense(1)], "squared_error")
    assert not {*origins[data.train.rows]} & {*origins[data.test.rows]}
    assert 0.2 <= len(data.test) / len(y) < 0.23


def test_repeated_discrete_table_holds_out_whole_sets_of_copies():
    rows = np.tile(np.random.default_rng(6).integers(0, 3, (500, 5)), (4, 1))
    data = load(Arrays(values={"x": rows[:, :4], "y": rows[:, 4]}, test=0.2), [dense(3)])
    assert len(data.test) == 400
    assert not (np.unique(rows[data.test.rows], axis=0, return_counts=True)[1] % 4).any()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    graph = mc.loads(SPEC, {"data.path": write_table(directory / "first.csv", slice(500))})
    mc.run(graph, out=directory / "run", report=False)
    return directory / "run", load_run_dataset(graph, History())


def load_after(directory, path, overrides=None):
    graph = mc.loads(SPEC, {"data.path": path, "train.start_from": directory} | (overrides or {}))
    graph = adapt_inputs(graph, history := load_history(graph))
    validate_outputs(graph, dataset := load_run_dataset(graph, history))
    return dataset


@pytest.mark.parametrize(
    ("origins", "seed", "suffix"),
    [(np.arange(550), 0, ""), (np.arange(500), 7, "weights.safetensors"), (RANDOM.permutation(550), 0, "")],
)
def test_trained_rows_are_not_held_out(first_run, tmp_path, origins, seed, suffix):
    directory, first = first_run
    data = load_after(directory / suffix, write_table(tmp_path / "a.csv", origins), {"data.seed": seed})
    assert not {*origins[get_held_out_rows(data)]} & {*first.train.rows}
    assert (len(data.validation), len(data.test)) == (len(origins) // 10, len(origins) // 5)


def test_trained_rows_are_left_out_of_a_test_file_or_refused(first_run, tmp_path):
    directory, first = first_run
    path, overrides = write_table(tmp_path / "a.csv", slice(500, None)), {"data.test": None}
    data = load_after(directory, path, overrides | {"data.test_path": write_table(tmp_path / "b.csv", slice(500))})
    assert data.test.rows.tolist() == sorted(get_held_out_rows(first))
    with pytest.raises(mc.SpecError, match=r"`start_from` trained on the rows .* leaves none for test"):
        load_after(directory, write_table(tmp_path / "c.csv", first.train.rows))


def test_chained_and_resumed_runs_remember_all_trained_rows(first_run, tmp_path):
    earlier, first = shutil.copytree(first_run[0], tmp_path / "first"), first_run[1]
    origins = np.arange(300, 550)
    path = write_table(tmp_path / "a.csv", origins)
    graph, second = mc.loads(SPEC, {"data.path": path, "train.start_from": earlier}), load_after(earlier, path)
    mc.run(graph, out=tmp_path / "second", report=False)
    shutil.rmtree(earlier)
    assert load_run_dataset(graph, load_history(graph, tmp_path / "second")).fingerprint == second.fingerprint
    third = load_after(tmp_path / "second", write_table(tmp_path / "b.csv"), {"data.seed": 1})
    assert not {*get_held_out_rows(third)} & {*first.train.rows, *origins[second.train.rows]}


@pytest.mark.parametrize("is_discrete", [False, True])
def test_trained_rows_of_arrays_are_counted_by_value(is_discrete):
    random = np.random.default_rng(4)
    x = random.integers(0, 2, (550, 2)) if is_discrete else random.normal(size=(550, 2))
    values = {"x": x, "y": random.integers(0, 3, 550)}
    first = load(Arrays(values={name: array[:500] for name, array in values.items()}, test=0.2), [dense(3)])
    graph = mc.loads(SPEC, {"data": {"source": "arrays", "values": values, "test": 0.2}})
    data = load_run_dataset(graph, History(trained_keys=first.get_hashes().compute_keys(first.train.rows)))
    rows = np.column_stack([*values.values()])
    assert len(data.test) == 110
    for row in np.unique(rows, axis=0):
        is_equal = (rows == row).all(axis=1)
        assert is_equal[data.train.rows].sum() >= is_equal[first.train.rows].sum()


def test_columns_are_matched_by_name(first_run, tmp_path):
    directory, first = first_run
    data = load_after(directory, write_table(tmp_path / "a.csv", slice(500), ("y", "town", "b", "a")))
    np.testing.assert_equal(data.train.arrays(), first.train.arrays())
    only_nice = load_after(directory, write_table(tmp_path / "b.csv", COLUMNS["town"] == "Nice"))
    assert only_nice.train.take([0])["features"][0, 2:].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("changes", "node", "message"),
    [
        ({"y": np.char.replace(COLUMNS["y"], "cat", "owl")}, "logits", "cat, dog, fox, and this one has dog, fox, owl"),
        ({"y": np.arange(550) % 3}, "logits", "cat, dog, fox, and this one has 0, 1, 2"),
        ({"names": ("a", "c", "town", "y"), "c": COLUMNS["b"]}, "hidden", "had the number feature 'b'"),
        ({"names": (*COLUMNS, "c"), "c": COLUMNS["b"]}, "hidden", "had no feature 'c'"),
        ({"town": np.char.replace(COLUMNS["town"], "Lyon", "Pau")}, "hidden", "'Pau' is not a category of the run"),
    ],
)
def test_other_classes_or_columns_are_refused_unless_their_node_is_renamed(first_run, tmp_path, changes, node, message):
    path = write_table(tmp_path / "a.csv", **changes)
    with pytest.raises(mc.SpecError, match=message):
        load_after(first_run[0], path)
    assert load_after(first_run[0], path, {f"nodes.{node}.name": "fresh"}).test


def test_swapped_column_names_are_refused_as_changed_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moreau_compile.runs.sweep.save_results", lambda *_: None)
    path, vary = Path(write_table("first.csv")), {"optimizer.learning_rate": [0.1]}
    mc.sweep(mc.loads(SPEC), vary, out="sweep", keep_weights=True)
    path.write_text(path.read_text().replace("a,b", "b,a", 1))
    with pytest.raises(mc.SpecError, match=r"because the data in .* changed"):
        mc.sweep(mc.loads(SPEC), vary, out="sweep", resume=True)
    with pytest.raises(mc.SpecError, match="because data changed"):
        mc.run(mc.loads(SPEC), out=next(Path("sweep/cells").iterdir()), resume=True)


def test_format_1_run_is_a_start_only_while_its_rows_are_unchanged(tmp_path):
    directory = shutil.copytree(FIXTURES, tmp_path / "format_1")
    earlier = mc.load(directory / "table" / "spec.yaml")
    trained = load_run_dataset(earlier, load_history(earlier, directory / "table"))
    assert trained.fingerprint == "38-4daaee2c"
    graph = mc.load(directory / "sweep.yaml", {"train.start_from": directory / "table", "data.seed": 5})
    assert not {*get_held_out_rows(load_run_dataset(graph, load_history(graph)))} & {*trained.train.rows}
    with (directory / "homes.csv").open("a") as file:
        file.write("h99,Nice,01,50,2,100000\n")
    assert not {*get_held_out_rows(load_run_dataset(graph, load_history(graph)))} & {*trained.train.rows}
    (directory / "homes.csv").write_text((directory / "homes.csv").read_text().replace("Nice", "Lyon"))
    with pytest.raises(mc.SpecError, match="format 1, and its training rows cannot be identified"):
        load_history(graph)
