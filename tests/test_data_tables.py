"""Tables as people save them."""

import bz2
import gzip
import lzma
import uuid
import zipfile
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from test_data import FUZZ, dense, graph_for

from moreau_compile.data import Csv, Preprocessing, load_dataset
from moreau_compile.errors import SpecError
from moreau_compile.runs.prediction_data import read_prediction_data
from moreau_compile.runs.starter_table import propose_columns

CLEAN = "floor_area,price,town,kind\n1.5,1200,Zürich,flat\n-2.25,30,Lyon,house\n3,1000000.5,Lyon,flat\n"
FEATURES = [[1.5, 1200, 0, 1], [-2.25, 30, 1, 0], [3, 1000000.5, 1, 0]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def table(tmp_path):
    def write(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def load(path, outputs=2, loss="cross_entropy", **keys):
    source = Csv(**{"path": path, "target": "kind"} | keys)
    graph = graph_for(source, [dense(outputs)], loss)
    return load_dataset(source, graph), source, graph


def load_arrays(path, **keys):
    arrays = Csv(**{"path": path, "target": "kind"} | keys).load().raw_splits["train"].arrays
    return {name: array[np.arange(len(array))] for name, array in arrays.items()}


def convert(data, trained):
    """Return the features of `data` as a run with the result `trained` of `load` converts them, and the counts."""
    dataset, source, graph = trained
    rows = read_prediction_data(data, source, graph, Preprocessing.from_json(dataset.preprocessing.to_json()))
    return rows.split.arrays()["features"].tolist(), rows.counts


def write_parquet(path, **columns):
    parquet.write_table(pa.table(columns), path)
    return path


def with_column(name, cells, text=CLEAN):
    return "".join(f"{cell},{line}\n" for cell, line in zip((name, *cells), text.splitlines(), strict=True))


SAME = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "decimal commas and groups": EUROPEAN.replace("1200", "1.200").replace("1000000", "1.000.000"),
    "decimal commas in one column": CLEAN.replace("1.5,", '"1,5",').replace("-2.25", '"-2,25"'),
    "groups and a currency": CLEAN.replace("1200", '"$1,200"').replace("1000000.5", '"$1,000,000.5"'),
    "typeset numbers": CLEAN.replace("-", "−").replace("1000000", "1\u202f000\u202f000"),
    "titles": 'Kind\n\n"Homes, by kind",,,\nkind,2020\n' + CLEAN,
    "a separator hint": "sep=;\n" + EUROPEAN,
    "a header in two lines": CLEAN.replace("floor_area", '"floor\narea"'),
    "numpy's header": "# " + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "spaces": CLEAN.replace(",", " , ").replace("Lyon", '"Lyon"'),
    "letter case": CLEAN.replace("kind", "KIND").replace("Lyon,flat", "LYON.,Flat"),
    "spare separators": CLEAN.replace("flat\n", "flat,\n").replace("house\n", "house,\n"),
    "an empty column": with_column("", ["", "", ""]),
    "pandas' index": with_column("", [0, 1, 2]),
    "an id": with_column("ID", [7, 3, 9]),
    "a named id": with_column("HomeId", ["a7", "a3", "a9"]),
}


@pytest.mark.parametrize("variant", SAME)
def test_table_values_are_independent_of_the_dialect(table, variant):
    arrays = load_arrays(table(SAME[variant]))
    assert (arrays["features"].tolist(), arrays["target"].tolist()) == (FEATURES, ["flat", "house", "flat"])


def test_parquet_and_gzip(table, tmp_path):
    columns = {
        "a": [1.5, -2.25, None],
        "b": [1200, 30, 5],
        "town": ["Zürich", "Lyon ", None],
        "kind": [True, False, True],
    }
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    arrays = load_arrays(tmp_path / "a.parquet", missing="9")
    assert arrays["features"].tolist() == [*FEATURES[:2], [9, 5, 0, 0]]
    for name, module in {"a.csv.gz": gzip, "X.CSV.GZ": gzip, "a.csv.xz": lzma, "a.csv.bz2": bz2}.items():
        assert load_arrays(table(module.compress(CLEAN.encode()), name))["features"].tolist() == FEATURES


COUNTED = "sample,a,b,kind\n" + "".join(f"{101 + row},{row % 3},{row % 4},flat\n" for row in range(12))
HEADERLESS = "5.1,3.5,1.4,alpha\n4.9,3,1.5,alpha\n7,3.2,4.7,beta\n6.3,2.5,6,gamma\n6.4,3.1,4.5,beta\n"


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        *(
            ("Homes\n\n" + CLEAN.replace(",30,", f",{cell},"), {}, f"row 5, column 'price': {said} is ")
            for cell, said in [("", "an empty cell"), ("n/a", "'n/a'"), ("inf", "'inf'"), ("many", "'many'")]
        ),
        (CLEAN.replace(",30,", ",30%,"), {"missing": "mean"}, "row 3, column 'price': '30%' is not a number"),
        (CLEAN.replace("1200", "$1200").replace(",30,", ",€30,"), {}, "row 3, column 'price': '€30' is not in"),
        (
            CLEAN.replace("1.5", '"1,5"'),
            {"missing": 0},
            "column 'floor_area': '1,5' is not a number with a decimal point",
        ),
        (with_column("day", ["2024-01-01"] * 3), {}, "row 2, column 'day'.*`categorical` or `id`"),
        (CLEAN.replace("house", ""), {"missing": "mean"}, "row 3, column 'kind': an empty cell"),
        (CLEAN.replace("Zürich", ""), {}, "row 2, column 'town': an empty cell"),
        (CLEAN.replace(",30,", ","), {}, "row 3 has 3 cells, but the header has 4"),
        (CLEAN.replace("house", "house,1"), {}, "row 3 has 5 cells"),
        (CLEAN.replace("house", '"house'), {}, "row 3, column 'kind' opens a quote"),
        (CLEAN.replace("Lyon", '"'), {}, "row 3, column 'town' opens a quote"),
        (CLEAN + "2.25,9,Total,flat\n", {}, "row 5, column 'town': 'Total' marks a summary row"),
        ("a;kind\n1.234;x\n2;y\n", {}, "row 2, column 'a': '1.234' may have a decimal mark or a thousands"),
        ('a,kind\n"1,234",x\n2,y\n', {}, "'1,234' may have a decimal"),
        ("gene,kind\nAa,x\naa,y\naa,y\n", {}, "'Aa' .* and 'aa' .* may be one category or two"),
        (COUNTED, {}, "column 'sample' .* may be an id"),
        (with_column("shop_id", [1, 1, 2]), {}, "column 'shop_id' .* may be an id"),
        (with_column("price", [1, 1, 2]), {}, "2 columns named 'price'"),
        (CLEAN, {"target": "knd"}, "no column 'knd'.*did you mean 'kind'"),
        (CLEAN, {"features": ["price", "kind"]}, "also the target"),
        (CLEAN.encode("cp1252"), {}, "not utf-8 text, at line 2; set `encoding`"),
        (CLEAN.encode("utf-16"), {}, "not utf-8 text, at line 1; set `encoding`"),
        (CLEAN, {"encoding": "klingon"}, "unknown `encoding`"),
        *(
            (HEADERLESS, {"target": target}, "has no header.*`columns`")
            for target in ("alpha", "beta", "gamma", "4", "3")
        ),
        ("red,small,yes\nred,big,no\nblue,small,yes\nblue,big,no\n", {"target": "yes"}, "has no header"),
        (CLEAN + CLEAN, {}, "row 5 repeats the header"),
        (CLEAN + "\ufeff" + CLEAN, {}, "row 5 repeats the header"),
        ("town,kind\nx,a\ntown,kind\ny,b\n", {}, "row 3 repeats the header"),
        (CLEAN.replace("30,Lyon", "30,Subtotal"), {}, "row 3, column 'town': 'Subtotal' marks a summary"),
        (CLEAN + "2,9,Total,flat\n1,3,Average,flat\n", {}, "row 5, column 'town': 'Total' marks a summary"),
        ("town,a,kind\nx,5,u\nx,6,v\nTotal,11,u\ny,1,u\ny,7,v\nTotal,8,u\nz,2,v\n", {}, "row 4, column 'town'"),
        ('a,kind\n1,x\n2,"\n3,"\n4,y\n', {}, "row 3, column 'kind' opens a quote"),
        ('a,town,kind\n1,x,u\n2,",v\n\n3,"x, y",u\n4,",v\n', {}, "row"),
        ("gene,kind\n" + "AABB,x\nAaBb,y\naabb,z\n" * 5, {}, "'AaBb' .* 'AABB' .*`keep_case"),
        (CLEAN.replace(",30,", ",eighty,"), {"missing": "mean"}, "row 3, column 'price': 'eighty' is not a number"),
        ("day,a,kind\n2024-01-01,1,x\nsoon,2,y\n", {"time": "day"}, "row 3, column 'day': 'soon' is not a time"),
        ("day,a,kind\n01/02/2024,1,x\n02/01/2024,2,y\n", {"time": "day"}, "ambiguous order of day and month"),
        ("1.5,2\n3,4\n", {"target": ()}, "no header"),
        ("a,kind\n", {}, "no rows"),
    ],
)
def test_ambiguous_table_is_rejected_with_its_location(table, text, keys, message):
    with pytest.raises(SpecError, match=message):
        load_arrays(table(text), **keys)


@pytest.mark.parametrize(
    ("text", "keys", "first_row"),
    [
        ("a;kind\n1.234;x\n2;y\n", {"decimal": "comma"}, [1234]),
        ("a;b;kind\n1.234;0.5;x\n", {}, [1.234, 0.5]),
        ("a\tb\n1,5\t2,5\n", {"target": ()}, [1.5, 2.5]),
        ("gene,kind\nAa,x\naa,y\n", {"keep_case": True}, [1, 0]),
        ("rooms,kind\n10,x\n9,y\n", {"categorical": "Rooms"}, [0, 1]),
        ("version,kind\n3.10,x\n3.1,y\n", {"categorical": "version"}, [0, 1]),
        (f"code,kind\n{2**53 + 1},x\n{2**53},y\n", {"categorical": "code"}, [0, 1]),
        ("gene,kind\n" + "AABB,x\nAaBb,y\naabb,z\n" * 5, {"keep_case": True}, [1, 0, 0]),
        ("region,kind\nNA,x\nEU,y\nAS,x\n", {"missing": "median"}, [0, 0, 1]),
        ("region,kind\nNA,x\nEU,y\nAS,x\n", {"missing": "median", "missing_values": "NA"}, [0, 0]),
        ("a,kind\nunknown,x\n4,y\n-999,x\n", {"missing": "mean", "missing_values": ["unknown", "-999"]}, [4]),
        ('a, town, kind\n1, "x, z", u\n2, y, v\n', {}, [1, 1, 0]),
        ('a,town,kind\n1,"x\nz",u\n2,y,v\n', {}, [1, 1, 0]),
        ("PAR1,kind\n7,x\n", {}, [7]),
        ("NO,NO2,kind\n12,3,x\n40,5,y\n7,9,x\n", {}, [12, 3]),
        ("grade,kind\nGood,x\nAverage,y\nGood,y\nAverage,x\n", {}, [0, 1]),
        ("2019,2020,2021\n5,6,7\n", {"target": "2021"}, [5, 6]),
        (HEADERLESS, {"columns": ["a", "b", "c", "kind"]}, [5.1, 3.5, 1.4]),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}, FEATURES[0]),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, FEATURES[0]),
        (COUNTED, {"id": "sample"}, [0, 0]),
        (COUNTED, {"features": ["b", "sample"]}, [0, 101]),
    ],
)
def test_data_keys_resolve_ambiguous_tables(table, text, keys, first_row):
    assert load_arrays(table(text), **keys)["features"][0].tolist() == first_row


@pytest.mark.parametrize(("missing", "fill"), [("mean", 3), ("median", 2), ("-1", -1)])
def test_fills_and_categories_come_from_the_training_rows(table, missing, fill):
    train = table("a,town,kind\n1,x,0\n2,y,1\n6,x,0\nn/a,,1\n")
    test = table("KIND;town;a\n1;new;NA\n0;Y;100,5\n", "test.csv")
    data, *_ = load(train, test_path=test, missing=missing)
    assert data.train.arrays()["features"][3].tolist() == [fill, 0, 0]
    assert data.test.arrays()["features"].tolist() == [[fill, 0, 0], [100.5, 0, 1]]


def test_a_category_that_only_held_out_rows_have_is_all_zeros(table):
    data, *_ = load(table("town,kind\nx,0\ny,1\nz,0\nw,1\n"), test=0.25)
    assert data.train.arrays()["features"].sum(0).tolist() == [1, 1, 1]
    assert data.test.arrays()["features"].tolist() == [[0, 0, 0]]


def test_a_table_is_read_again_once_it_has_changed(table):
    assert [load_arrays(table(f"a,kind\n{cell},x\n"))["features"].item() for cell in (1, 22)] == [1, 22]


def test_several_targets(table):
    data, *_ = load(table(CLEAN), 2, "squared_error", target=["price", "floor_area"], features="town")
    assert data.train.arrays()["y"].tolist() == [[1200, 1.5], [30, -2.25], [1000000.5, 3]]


def test_prediction_matches_columns_by_name_and_keeps_the_rows_in_order(table):
    data, source, graph = load(table(with_column("id", "abc", CLEAN.replace("Zürich", "None"))), standardize=True)
    fitted = Preprocessing.from_json(data.preprocessing.to_json())
    assert (fitted, fitted.classes) == (data.preprocessing, ["flat", "house"])
    expected = data.train.take([1, 0])

    new = "TOWN;note;Price;kind;floor area;id\nlyon;;30;house;-2,25;007\nNone;x;1200;FLAT;1,5;=1+1\n"
    columns = {"town": ["Lyon", "None"], "price": [30, 1200], "floor_area": [-2.25, 1.5], "id": ["007", "=1+1"]}
    for given_data in (table(new), table(new.replace("FLAT", ""), "b.csv"), columns, pa.table(columns)):
        rows = read_prediction_data(given_data, source, graph, fitted)
        assert rows.ids == {"id": ["007", "=1+1"]}
        np.testing.assert_equal(rows.split.arrays(), {"features": expected["features"]})
    alone, _ = convert(table("town,price,floor_area\nNone,1200,1.500\n"), (data, source, graph))
    assert alone == expected["features"][1:].tolist()

    for text, message in [
        (new.replace("lyon", "Lion"), "row 2, column 'TOWN': 'Lion' is not one of the categories.*'Lyon'"),
        (new.replace("Price", "cost"), "no column 'price'"),
        ("town;price;floor_area\nLyon;1;1,500\n", "may have a decimal"),
        ("town;price;floor_area\nLyon;1.200;1,5\n", "'1.200' may have a decimal"),
    ]:
        with pytest.raises(SpecError, match=message):
            convert(table(text), (data, source, graph))


def test_categories_are_matched_as_typed_whatever_the_other_rows(table):
    trained = load(table("code,kind\n01,a\n02,b\nX,a\n"), categorical="code", missing=0)
    features, counts = convert(table("code\n01\n02\n1\n", "new.csv"), trained)
    assert (features, counts.unknown_categories) == ([[1, 0, 0], [0, 1, 0], [0, 0, 0]], {"code": 1})


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        (["01234", "02139"], ["01234", "02139"], [0, 1]),
        (["3.10", "3.1"], ["3.1", "3.10"], [1, 0]),
        ([2**53 + 1, 2**53], [str(2**53), str(2**53 + 1)], [1, 0]),
        (["1.0", "0.0"], None, [1, 0]),
        (["more", "2"], ["2", "more"], [1, 0]),
        ([">50K", "<=50K"], ["<=50K", ">50K"], [1, 0]),
    ],
)
def test_labels_stay_as_typed(table, labels, classes, indices):
    data, *_ = load(table("a,kind\n" + "".join(f"0.5,{label}\n" for label in labels)))
    assert (data.preprocessing.classes, data.train.arrays()["y"].tolist()) == (classes, indices)


def test_test_labels_match_training_labels_in_another_spelling(table):
    data, *_ = load(table("a,kind\n1,Yes\n2,No\n"), test_path=table("a,kind\n1,yes.\n2,no\n3,yes\n", "test.csv"))
    assert (data.preprocessing.classes, data.test.arrays()["y"].tolist()) == (["No", "Yes"], [1, 0, 1])


def test_stray_spelling_is_merged_and_reported(table):
    data, *_ = load(table("town,kind\n" + "Lyon,a\nNice,b\n" * 9 + "LYON,a\n"))
    assert data.train.arrays()["features"].sum(0).tolist() == [10, 9]
    assert "column 'town': read 'LYON' as 'Lyon'" in data.notes


def test_prediction_counts_changes_and_rejects_words_in_number_columns(table):
    trained = load(table("age,town,kind\n10,Paris,a\n30,Lyon,b\n"), missing="mean")
    features, counts = convert(table("age,town,NO,kind\n,Pariss,1,\n5,,2,\n", "new.csv"), trained)
    assert features == [[20, 0, 0], [5, 0, 0]]
    assert counts.describe() == [
        "filled cells: 2 (age 1, town 1)",
        "unknown categories: 1 (town 1)",
        "dropped columns: 1 (NO)",
    ]
    with pytest.raises(SpecError, match="row 3, column 'age': 'eighty' is not a number"):
        convert(table("age,town\n1,Lyon\neighty,Lyon\n2,Lyon\n", "new.csv"), trained)


@pytest.mark.parametrize("text", ['a\n2\n""\n8\n', "a\n2\n\n8\n\n", "a,note\n2,\n,\n\n8,\n"])
def test_empty_row_keeps_its_prediction(table, text):
    path, training_path = table(text, "new.csv"), table("a,kind\n1,x\n5,y\n")
    assert convert(path, load(training_path, missing="mean"))[0] == [[2], [3], [8]]
    with pytest.raises(SpecError, match="row 3, column 'a': an empty cell"):
        convert(path, load(training_path))


def test_trailing_separator_rows_are_ignored_where_nothing_fills_them(table):
    assert convert(table("a,note\n2,\n,\n,\n", "new.csv"), load(table("a,kind\n1,x\n5,y\n")))[0] == [[2]]


@pytest.mark.parametrize("text", ["1,2,x\n", "1,2\n", "b,a\n2,1\n"])
def test_prediction_file_may_lack_the_header_of_named_columns(table, text):
    trained = load(table("3,4,x\n5,7,y\n"), columns=["a", "b", "kind"])
    assert convert(table(text, "new.csv"), trained)[0] == [[1, 2]]


def test_typed_values_are_read_by_type_and_unit(tmp_path):
    def write(name, unit):
        waits = pa.array([timedelta(seconds=2), timedelta(seconds=3)], pa.duration(unit))
        prices = [Decimal("1.250"), Decimal("2.000")]
        return write_parquet(tmp_path / name, price=prices, text=["0,5", "2"], wait=waits, kind=["x", "y"])

    trained = load(write("a.parquet", "ms"))
    expected = [[1.25, 0.5, 2000], [2, 2, 3000]]
    assert trained[0].train.arrays()["features"].tolist() == convert(write("b.parquet", "us"), trained)[0] == expected
    with pytest.raises(SpecError, match=r"'wait' .* has type int64; store it as a duration"):
        convert({"price": [1], "text": [1], "wait": [2]}, trained)


def test_parquet_directories_uuids_and_lists(tmp_path):
    ids = [uuid.UUID(int=1), uuid.UUID(int=2)]
    (directory := tmp_path / "parts").mkdir()
    for index, value in enumerate(ids):
        columns = {"id": pa.array([value.bytes], pa.uuid()), "a": [index + 0.5], "tags": [[1]], "kind": ["xy"[index]]}
        write_parquet(directory / f"{index}.parquet", **columns)
    with pytest.raises(SpecError, match=r"'tags' .* has the nested type list"):
        load(directory)
    data, source, graph = load(directory, features="a")
    rows = read_prediction_data(directory, source, graph, data.preprocessing)
    assert (rows.ids, rows.split.arrays()["features"].tolist()) == ({"id": [*map(str, ids)]}, [[0.5], [1.5]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b"a,kind\n1,p\n"), "is compressed, but not named .gz"),
        (b"\x28\xb5\x2f\xfd\x00\x80", "is compressed"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "or a workbook"),
        ("a,kind\n1,p\n".encode("utf-16-le"), "UTF-16"),
        (b"c,d,kind\nu,v,p\nv,u,q\nd,c,kind\nu,u,p\n", "row 4 repeats the header at row 1"),
        (b"c,a,kind\nu,3,5\nv,4,6\nu,5,7\nGesamt,12,18\n", "row 5, column 'c': 'Gesamt' marks a summary row"),
        (b"c,a,kind\nu,3,5\nv,4,6\nu,5,7\n,12,18\n", "row 5, column 'c': an empty cell marks a summary row"),
        (b"c,a,kind\nTotal,12,18\nu,3,5\nv,4,6\nu,5,7\n", "row 2, column 'c': 'Total' marks a summary row"),
    ],
)
def test_binary_files_and_rows_that_are_not_examples_are_refused_with_their_cause(tmp_path, content, message):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(SpecError, match=message):
        Csv(path=path, target="kind", missing="median").load()


def test_word_in_standardized_target_is_reported_at_its_cell(table):
    with pytest.raises(SpecError, match="row 2, column 'kind': 'euros' is not a number"):
        load(table("a,kind\n,euros\n1,5\n2,7\n"), 1, "squared_error", missing="mean", standardize_target=True)


def test_zip_archive_is_refused_as_such(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN)
    with pytest.raises(SpecError, match="is a zip archive"):
        load_arrays(tmp_path / "a.zip")


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%d %b %Y", "%Y%m%d"])
def test_latest_rows_are_held_out_and_equal_times_stay_together(table, date_format):
    days = np.random.default_rng(0).permutation(120) // 3
    rows = (f"{date(2023, 12, 10) + timedelta(int(day)):{date_format}},{day},{day % 2}\n" for day in days)
    data, *_ = load(table("day,a,kind\n" + "".join(rows)), time="day", test=0.11, validation=0.1)
    assert [{*days[split.rows]} for split in (data.validation, data.test)] == [{*range(31, 35)}, {*range(35, 40)}]


def test_extra_input_is_named_instead_of_the_target(table):
    source, inputs = (
        Csv(path=table(CLEAN), target="kind"),
        {"x": {"shape": 4}, "y": {"dtype": "int"}, "z": {"shape": 2}},
    )
    nodes = [dense(2) | {"name": "hidden", "from": "x"}, {"op": "add", "from": ["hidden", "z"]}]
    with pytest.raises(SpecError, match="nothing feeds 'z'"):
        load_dataset(source, graph_for(source, nodes, inputs=inputs))


def test_one_hot_features_are_not_stored_densely(table):
    path = table("code,kind\n" + "".join(f"c{row % 1000},{row % 2}\n" for row in range(5000)))
    features = Csv(path=path, target="kind", categorical="code").load().raw_splits["train"].arrays["features"]
    assert (features.shape, features.numbers.size + features.one_hot_indices.size) == ((5000, 1000), 5000)


@pytest.mark.parametrize(("name", "classes"), [("wine", 3), ("diabetes", None)])
def test_the_tables_of_scikit_learn(tmp_path, name, classes):
    from sklearn import datasets

    bunch, path = getattr(datasets, f"load_{name}")(), tmp_path / "a.csv"
    rows = np.column_stack([bunch.data, bunch.target])
    np.savetxt(path, rows, delimiter=",", header=",".join([*bunch.feature_names, "target"]))
    proposal = propose_columns(Csv(path=path, target="Target"))
    assert (proposal.row_count, proposal.target, proposal.class_count) == (len(rows), "target", classes)
    assert (proposal.features, proposal.categorical) == (list(bunch.feature_names), [])
    data, *_ = load(path, classes or 1, "cross_entropy" if classes else "squared_error", target="target")
    np.testing.assert_array_equal(np.column_stack([*data.train.arrays().values()]), rows.astype(np.float32))


def test_init_infers_column_roles(table):
    rows = "".join(
        f"{n},name {chr(97 + n)},{n % 5 or ''},{'ab'[n % 2]},2024-01-{n + 1:02},c{n % 3}\n" for n in range(12)
    )
    proposal = propose_columns(Csv(path=table(",who,size,town,day,kind\n" + rows), target="kind"))
    assert (proposal.ids, proposal.time, proposal.features) == (["Unnamed: 0", "who"], "day", ["size", "town"])
    assert (proposal.class_count, proposal.categorical, proposal.incomplete) == (3, ["town"], ["size"])


def test_a_damaged_table_gives_a_result_or_a_spec_error(table):
    _, source, graph = load(table(CLEAN))
    pieces = st.sampled_from([*',;\t"\n\r .-0e\0$', "kind", "town", "nan", "1e999", "1e300", "\ufeff", "é", "\n,,,\n"])
    edit = st.tuples(st.integers(0, 100), st.integers(0, 30), st.lists(pieces, max_size=3))

    @FUZZ
    @given(st.sampled_from(list(SAME.values())), st.lists(edit, max_size=3), st.sampled_from([None, "mean"]))
    def read(text, edits, missing):
        for start, removed, added in edits:
            text = text[:start] + "".join(added) + text[start + removed :]
        table(text)
        for attempt in (
            lambda: [np.array(propose_columns(source).row_count)],
            lambda: load_dataset(source.model_copy(update={"missing": missing}), graph).train.arrays().values(),
        ):
            try:
                assert all(np.isfinite(array).all() for array in attempt())
            except SpecError:
                continue

    read()
