"""The sources of arrays, images and sequences, and how their values are fitted to a graph."""

import gzip
import json
import subprocess
import sys
import threading
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moreau_compile.data import (
    SOURCES,
    Arrays,
    Preprocessing,
    infer_inputs,
    load_dataset,
    prefetch_items,
)
from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.node import Input, Term, read_nodes
from moreau_compile.runs.prediction_data import read_prediction_data

FUZZ = settings(max_examples=150, derandomize=True, database=None, deadline=None)
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (12, 4, 6), np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3


def dense(features):
    return {"op": "dense", "features": features}


def graph_for(source, nodes, loss="cross_entropy", target="y", inputs=None, **term):
    nodes, term = read_nodes(nodes), Term.read({"op": loss, "target": target, **term})
    declared = {name: Input.read(entry) for name, entry in inputs.items()} if inputs else None
    graph = Graph()
    for name, entry in (declared or infer_inputs(source, nodes, [term])).items():
        graph.input(name, entry.shape, entry.dtype, entry.mask)
    graph.extend(nodes)
    graph.add_term(term)
    return graph


def load(source, *arguments, **options):
    source = SOURCES.read(source)
    return load_dataset(source, graph_for(source, *arguments, **options))


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def idx_source(folder, zipped=False, **keys):
    for stem, rows in (("train", slice(9)), ("t10k", slice(9, None))):
        for name, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS)):
            content = idx_bytes(array[rows])
            (folder / f"{stem}-{name}-ubyte{'.gz' * zipped}").write_bytes(gzip.compress(content) if zipped else content)
    return SOURCES.read({"source": "idx", "path": folder, **keys})


def test_digits_are_those_of_scikit_learn_with_a_fixed_fifth_held_out():
    from sklearn.datasets import load_digits

    features, labels = load_digits(return_X_y=True)
    data = load("digits", [dense(10)])
    assert (len(data.train), len(data.test), data.validation) == (1438, 359, None)
    assert sorted([*data.train.rows, *data.test.rows]) == list(range(1797))
    np.testing.assert_array_equal(data.test.arrays()["features"], features[data.test.rows] / 16)
    np.testing.assert_array_equal(data.test.arrays()["y"], labels[data.test.rows])
    smaller = load({"source": "digits", "validation": "0.1", "limit": "100"}, [dense(10)])
    assert (len(smaller.train), len(smaller.validation)) == (100, 180)
    assert list(smaller.test.rows) == list(data.test.rows)
    assert not {*smaller.train.rows} & {*smaller.validation.rows, *smaller.test.rows}


def test_digits_sample_imports_neither_sklearn_nor_pyarrow():
    code = (
        "import sys, moreau_compile.data as d; d.Digits().load_sample(); print({'sklearn', 'pyarrow'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


CONV = {"op": "conv", "features": 2, "kernel_size": 3}


@pytest.mark.parametrize(
    ("nodes", "term", "expected"),
    [
        ([dense(3)], {}, {"image": ((24,), "float"), "y": ((), "int")}),
        ([{"op": "flatten", "from": "a"}, dense(3)], {}, {"a": ((4, 6), "float"), "y": ((), "int")}),
        ([CONV, "flatten", dense(3)], {}, {"image": ((4, 6, 1), "float"), "y": ((), "int")}),
        ([dense(3), "sigmoid"], {"op": "squared_error"}, {"image": ((24,), "float"), "y": ((3,), "float")}),
        ([dense(24)], {"op": "squared_error", "target": "image"}, {"image": ((24,), "float")}),
        ([dense(24) | {"from": "a"}], {"op": "huber", "target": "a"}, {"a": ((24,), "float")}),
        (
            [dense(3) | {"name": "hidden"}, dense(3) | {"from": "hiden"}],
            {},
            {"image": ((24,), "float"), "y": ((), "int")},
        ),
    ],
)
def test_inputs_are_inferred_from_the_names_and_ops_of_the_spec(tmp_path, nodes, term, expected):
    term = Term.read({"op": "cross_entropy", "target": "y"} | term)
    inputs = infer_inputs(idx_source(tmp_path), read_nodes(nodes), [term])
    assert [(name, (entry.shape, entry.dtype)) for name, entry in inputs.items()] == list(expected.items())


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_images_are_standardized_by_the_training_pixels(tmp_path, zipped):
    data = load(idx_source(tmp_path, zipped, standardize=True), [dense(3)])
    expected = (IMAGES[9:] - IMAGES[:9].mean()) / IMAGES[:9].std()
    batch = data.test.take([2, 0])
    np.testing.assert_allclose(batch["image"], expected.reshape(3, 24)[[2, 0]], atol=1e-6)
    assert (batch["image"].dtype, batch["y"].dtype, batch["y"].tolist()) == (np.float32, np.int32, [2, 0])


@pytest.mark.parametrize("loss", ["squared_error", "binary_cross_entropy"])
def test_an_autoencoder_leaves_the_labels_unused(tmp_path, loss):
    inputs = {"label": {"dtype": "int"}, "picture": {"shape": [24]}}
    data = load(idx_source(tmp_path), [dense(24) | {"from": "picture"}], loss, "picture", inputs)
    assert list(data.train.arrays()) == ["picture"]
    np.testing.assert_allclose(data.train.arrays()["picture"], IMAGES[:9].reshape(9, 24) / 255, rtol=1e-6)


def test_prediction_takes_images_in_any_container_and_either_unit(tmp_path):
    source = idx_source(tmp_path, zipped=True, standardize=True)
    data = load_dataset(source, graph := graph_for(source, [dense(3)]))
    np.save(tmp_path / "new.npy", IMAGES[9:])
    np.savez(tmp_path / "new.npz", pictures=IMAGES[9:] / 255, other=LABELS[9:])
    files = [tmp_path / name for name in ("", "new.npy", "new.npz", "t10k-images-idx3-ubyte.gz")]
    for new in (*files, {"image": IMAGES[9:].astype(int)}, IMAGES[9:]):
        split = read_prediction_data(new, source, graph, Preprocessing.from_json(data.preprocessing.to_json())).split
        np.testing.assert_allclose(split.arrays()["image"], data.test.arrays()["image"], atol=1e-6)


def test_cifar_planes_become_channels(tmp_path):
    records = RANDOM.integers(0, 256, (6, 3073), np.uint8)
    records[:, 0] = [0, 1, 1, 0, 1, 0]
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for name, rows in zip(("data_batch_1", "data_batch_2", "test_batch"), np.split(records, 3), strict=True):
        rows.tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_text("cat\ndog\n\n")
    data = load({"source": "cifar10", "path": tmp_path, "standardize": True}, ["flatten", dense(2)])
    images = records[:4, 1:].reshape(4, 3, 32, 32).transpose(0, 2, 3, 1)
    expected = (images - images.mean((0, 1, 2))) / images.std((0, 1, 2))
    np.testing.assert_allclose(data.train.arrays()["image"], expected, atol=1e-5)
    assert (data.preprocessing.classes, data.test.arrays()["y"].tolist()) == (["cat", "dog"], [1, 0])


def test_flips_and_crops_depend_only_on_the_key_and_the_position(tmp_path):
    data = load(idx_source(tmp_path, flip=True, crop=1), [dense(3)])
    batch, key = data.train.take(np.zeros(200, int)), jax.random.key(1)
    varied = np.asarray(jax.jit(data.augment)(batch, key)["image"])
    image = np.pad(batch["image"][0].reshape(4, 6), 1)
    views = [side[i : i + 4, j : j + 6] for side in (image, image[:, ::-1]) for i in range(3) for j in range(3)]
    assert {row.tobytes() for row in varied} == {view.tobytes() for view in views}
    np.testing.assert_array_equal(jax.jit(data.augment)(data.train.take([0] * 5), key)["image"], varied[:5])


X = RANDOM.normal(size=(6, 2))


@pytest.mark.parametrize(
    ("labels", "loss", "outputs", "expected", "classes"),
    [
        ([1, 2, 3, 3, 2, 1], "cross_entropy", 3, [0, 1, 2, 2, 1, 0], ["1", "2", "3"]),
        ([0.0, 2.0, 2.0, 0.0, 0.0, 2.0], "cross_entropy", 3, [0, 2, 2, 0, 0, 2], None),
        ([[10], [9], [9], [9], [9], [9]], "hinge", 2, [[1], [0], [0], [0], [0], [0]], ["9", "10"]),
        (list("babbba"), "binary_cross_entropy", 1, [1, 0, 1, 1, 1, 0], ["a", "b"]),
        ([-1, 1, 1, -1, 1, 1], "hinge", 1, [0, 1, 1, 0, 1, 1], ["-1", "1"]),
        ([0.5, 1, 0, 0, 0, 0.25], "binary_cross_entropy", 1, [0.5, 1, 0, 0, 0, 0.25], None),
        ([1, 2, 2, 1, 1, 1], "squared_error", 2, np.eye(2)[[0, 1, 1, 0, 0, 0]].tolist(), ["1", "2"]),
    ],
)
def test_labels_are_fitted_to_the_objective(labels, loss, outputs, expected, classes):
    data = load(Arrays(values={"x": X, "y": np.array(labels)}), [dense(outputs)], loss)
    assert (data.train.arrays()["y"].tolist(), data.preprocessing.classes) == (expected, classes)


@pytest.mark.parametrize(("stored", "declared"), [((6,), [1]), ((6, 1), [])])
def test_a_column_and_a_vector_of_targets_are_aligned(stored, declared):
    source = Arrays(values={"x": X, "y": X[:, 0].reshape(stored)})
    data = load(source, [dense(1)], "squared_error", inputs={"x": {"shape": 2}, "y": {"shape": declared}})
    assert data.train.arrays()["y"].shape == (6, *declared)


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("values", "keys", "message", "address"),
    [
        ({"x": changed(X, (4, 1), np.nan)}, {}, r"x\[4, 1\]: nan is not a finite", ("inputs", "x")),
        ({"x": changed(X, (0, 0), 1e60)}, {}, r"x\[0, 0\]: 1e\+60 .* float32", ("inputs", "x")),
        ({"y": [0, 1, 2, 2, 7, 0]}, {}, r"y\[4\]: 7.0 is one of 4 different labels", ("inputs", "y")),
        ({"y": [0, 1, 2, 2, 0.5, 0]}, {}, r"y\[4\]: 0.5", ("inputs", "y")),
        ({"y": [0, 1]}, {}, "differ in their number of rows", ("data",)),
        ({"x": np.zeros((6, 3))}, {}, r"has shape \(2,\), but .* has \(3,\)", ("inputs", "x")),
        ({"x_test": X}, {}, "no array named 'y'", ("inputs", "y")),
        ({"x_test": X, "y_test": LABELS[:6]}, {"test": 0.5}, "test rows of its own", ("data", "test")),
        ({}, {"test": 0.5, "validation": 0.5}, "none for training", ("data",)),
        ({}, {"flip": True}, "not an image", ("data", "flip")),
        ({}, {"standardize_target": True}, "not a quantity", ("data", "standardize_target")),
    ],
)
def test_invalid_arrays_are_rejected_with_their_index(values, keys, message, address):
    source = Arrays(values={"x": X, "y": LABELS[:6]} | values, **keys)
    with pytest.raises(SpecError, match=message) as caught:
        load(source, [dense(3)], inputs={"x": {"shape": 2}, "y": {"dtype": "int"}})
    assert caught.value.faults[0].address == address


def test_padding_is_excluded_from_validation_and_statistics():
    real = np.array([[1, 1, 0], [1, 0, 0]])
    values = {"x": np.where(real, [[1, 2, 0], [3, 0, 0]], np.nan)[..., None], "y": np.where(real, 1, -100), "m": real}
    inputs = {
        "m": {"shape": 3, "dtype": "bool"},
        "x": {"shape": [3, 1], "mask": "m"},
        "y": {"shape": 3, "dtype": "int"},
    }
    data = load(Arrays(values=values, standardize=True), [dense(2) | {"from": "x"}], inputs=inputs)
    assert data.preprocessing.scalings["x"].mean == [2]
    assert np.isfinite(data.train.arrays()["x"]).all()
    assert data.train.arrays()["y"].tolist() == real.tolist()


def test_standardization_uses_training_rows_and_handles_constants_and_offsets(tmp_path):
    x = np.stack([np.full(50, 0.1), 1e9 + RANDOM.normal(size=50)], axis=1)
    y = 100 + 5 * RANDOM.normal(size=(50, 1))
    np.savez(tmp_path / "a.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:] + 1, y_test=y[40:])
    source = {"source": "npz", "path": tmp_path / "a.npz", "standardize": True, "standardize_target": True}
    data = load(source, [dense(1)], "squared_error")
    expected = (x[40:] + 1 - x[:40].mean(0)) / [1, x[:40, 1].std()]
    np.testing.assert_allclose(data.test.arrays()["x"], expected, atol=1e-5)
    assert abs(data.train.arrays()["y"].std() - 1) < 1e-5
    np.testing.assert_allclose(data.preprocessing.restore(data.test.arrays()["y"]), y[40:], rtol=1e-6)


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}, {}]), y=[0, 1])
    np.save(tmp_path / "x.npy", np.array([{}, {}]))
    for source in ({"source": "npz", "path": tmp_path / "a.npz"}, {"source": "npy", "path": tmp_path}):
        with pytest.raises(SpecError, match="'x' holds pickled") as caught:
            load(source, [dense(2)])
        assert caught.value.faults[0].address == ("data", "path")


def test_memory_mapped_files_are_read_in_chunks(tmp_path):
    x = RANDOM.random((20_000, 500), np.float32)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", np.arange(len(x)) % 2)
    source = SOURCES.read({"source": "npy", "path": ".", "standardize": True}).resolve_paths(tmp_path)
    graph = graph_for(source, [dense(2)])
    tracemalloc.start()
    data = load_dataset(source, graph)
    batch, _ = data.train.take([19_999, 3]), data.fingerprint
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3
    expected = (x[[19_999, 3]] - x.mean(0, float)) / x.std(0, float)
    np.testing.assert_allclose(batch["x"], expected, atol=1e-5)


def test_prefetch_preserves_order_and_propagates_exceptions():
    def items():
        yield from ((number, threading.get_ident()) for number in range(5))
        raise SpecError("broken", "mend it")

    ahead = prefetch_items(items())
    numbers, threads = zip(*(next(ahead) for _ in range(5)), strict=True)
    assert numbers == (0, 1, 2, 3, 4)
    assert threading.get_ident() not in threads
    with pytest.raises(SpecError, match="broken"):
        next(ahead)


def test_the_fingerprint_follows_the_values_and_the_split():
    variants = [(X, 0), (X.copy(), 0), (changed(X, (3, 1), 9), 0), (X, 1)]
    sources = [Arrays(values={"x": x, "y": LABELS[:6]}, test=0.3, seed=seed) for x, seed in variants]
    first, same, *others = (load(source, [dense(3)]).fingerprint for source in sources)
    assert first == same
    assert first not in others


def test_the_fingerprint_covers_every_row_of_a_large_array(tmp_path):
    # The file is sparse, so it takes no room on the disk.
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.int64, (4098, 8192))
    np.save(tmp_path / "y.npy", np.arange(len(x)) % 2)
    before = load({"source": "npy", "path": tmp_path}, [dense(2)]).fingerprint
    x[1, 1] = 1
    assert load({"source": "npy", "path": tmp_path}, [dense(2)]).fingerprint != before


def test_small_arrays_are_written_into_a_spec_and_large_ones_are_not():
    small = SOURCES.read({"source": "arrays", "values": {"x": [["1e-1", "1/2"]], "y": ["2"]}})
    assert small.written()["values"] == {"x": [[0.1, 0.5]], "y": [2]}
    assert SOURCES.read(small.written()) == small
    written = Arrays(values={"x": np.zeros((10_000, 2))}).written()
    assert written == {"source": "arrays", "omitted": {"x": [10_000, 2]}}
    with pytest.raises(SpecError, match="passed from Python"):
        SOURCES.read(written).load()


def test_a_measured_series_is_one_example():
    ode = {
        "op": "ode", "length": 4, "dt": 0.1, "start": {"v": 1}, "derivatives": {"v": "-k * v"},
        "weights": {"k": {"init": 1}}, "output": "all",
    }  # fmt: skip
    data = load({"source": "arrays", "values": {"y": ["1", ".5", ".25", "0"]}}, [ode], "squared_error")
    assert data.train.arrays()["y"].tolist() == [[1, 0.5, 0.25, 0]]


def test_ambiguous_first_input_is_rejected():
    with pytest.raises(SpecError, match="unclear which array"):
        load(Arrays(values={"t": X, "x": X}), [dense(2)], "squared_error", "x")


def test_format_1_preprocessing_loads():
    saved = {
        "format": 1, "target": "y", "labels": {"y": ["a", "b"]}, "scalings": {"x": {"mean": [1], "deviation": [2]}},
        "columns": [{"name": "c", "levels": ["u"], "spare_levels": [], "fill": None}],
    }  # fmt: skip
    fitted = Preprocessing.from_json(json.dumps(saved))
    assert (fitted.classes, json.loads(fitted.to_json())) == (["a", "b"], saved)
    for text, message in (('{"format": 99}', "newer format"), ("{", "damaged"), ("[1]", "damaged")):
        with pytest.raises(SpecError, match=message):
            Preprocessing.from_json(text)


def test_text_becomes_windows_of_next_characters(tmp_path):
    text = "thé quick brown fox\njumps over the lazy dog"
    (tmp_path / "a.txt").write_text(text, "utf-8-sig", newline="\r\n")
    source = {"source": "text", "path": tmp_path / "a.txt", "length": 5, "stride": 2, "test": 0.2}
    size = len(set(text))
    data = load(source, [{"op": "embedding", "vocabulary": size, "features": 2}, dense(size)])
    letters = np.array(data.preprocessing.classes)
    assert ["".join(letters[ids[0]]) for ids in data.train.take([1]).values()] == [text[2:7], text[3:8]]
    assert 2 * data.train.rows.max() + 5 < 2 * data.test.rows.min() + 1
    with pytest.raises(SpecError, match=f"{size} different characters, but the embedding's `vocabulary` is 9"):
        load(source, [{"op": "embedding", "vocabulary": 9, "features": 2}, dense(size)])


def test_the_tasks_can_be_solved_from_their_sequences():
    keys = {"length": 40, "examples": 200}
    steps, labels = load({"source": "temporal_order", **keys}, ["flatten", dense(4)]).train.arrays().values()
    symbols = steps.argmax(-1)
    positions = np.nonzero(symbols < 2)[1].reshape(-1, 2)
    assert ({*positions[:, 0]}, {*positions[:, 1]}) == ({4, 5, 6, 7}, {16, 17, 18, 19})
    np.testing.assert_array_equal(symbols[symbols < 2].reshape(-1, 2) @ [2, 1], labels)
    steps, sums = load({"source": "adding", **keys}, ["flatten", dense(1)], "squared_error").train.arrays().values()
    np.testing.assert_allclose(steps[..., 0][steps[..., 1] == 1].reshape(-1, 2).sum(1), sums, rtol=1e-6)


@pytest.mark.parametrize("kind", ["idx", "cifar10", "npz"])
def test_damaged_files_give_a_result_or_a_spec_error(tmp_path, kind):
    source = idx_source(tmp_path)
    path, whole = tmp_path / "train-images-idx3-ubyte", [idx_bytes(IMAGES[:9]), gzip.compress(idx_bytes(IMAGES[:9]))]
    if kind == "cifar10":
        source = SOURCES[kind](path=tmp_path)
        path, whole = tmp_path / "data_batch_1.bin", [bytes(2 * 3073)]
    if kind == "npz":
        source = SOURCES[kind](path=(path := tmp_path / "a.npz"))
        whole = [save(path, x=X, y=LABELS[:6]) or path.read_bytes() for save in (np.savez, np.savez_compressed)]
    path.write_bytes(whole[0])
    graph = graph_for(source, [dense(3)])

    @FUZZ
    @given(st.sampled_from(whole), st.integers(0, 600), st.integers(0, 4) | st.just(10**4), st.binary(max_size=4))
    def read(content, start, removed, added):
        path.write_bytes(content[:start] + added + content[start + removed :])
        try:
            arrays = load_dataset(source, graph).train.arrays()
        except SpecError:
            return
        assert all(np.isfinite(array).all() for array in arrays.values())

    read()
