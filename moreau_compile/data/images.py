"""Image sets: scikit-learn's digits, MNIST-style IDX directories and CIFAR-10's binary directory."""

import gzip
import re
import zlib
from math import prod
from pathlib import Path
from typing import ClassVar

import numpy as np
lazy from sklearn.datasets import load_digits

from moreau_compile.data.partition import NO_HISTORY, History
from moreau_compile.data.preprocessing import Preprocessing
from moreau_compile.data.source import (
    SOURCES,
    PathText,
    RawArrays,
    Source,
    SourceData,
    report_read_errors,
    require_memory,
)
from moreau_compile.errors import SpecError, inside
from moreau_compile.settings import Fraction

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
CIFAR_SHAPE = (32, 32, 3)
CIFAR_FILES = {"train": r"data_batch_\d+\.bin", "test": r"test_batch\.bin"}
CIFAR_RECORD = 1 + prod(CIFAR_SHAPE)


def holds_grey_images(source: Source, name: str) -> bool:
    """Return whether the input `name`, which has two axes, is fed by an image source or by an array of bytes."""
    loaded = source.load_sample()
    dtypes = {stored.casefold(): array.dtype for stored, array in loaded.raw_splits["train"].arrays.items()}
    return bool(loaded.image_shape) or dtypes.get(name.casefold()) == np.uint8


@SOURCES.add("digits")
class Digits(Source):
    """1,797 images of 8×8, as 64 features in [0, 1]."""

    test: Fraction | None = 0.2

    def load(self, history: History = NO_HISTORY) -> SourceData:
        return self._wrap_arrays(*load_digits(return_X_y=True))

    def load_sample(self) -> SourceData:
        """A blank image shows the shapes, and spares `check` the slow import of scikit-learn."""
        return self._wrap_arrays(np.zeros((1, 64)), np.zeros(1))

    @staticmethod
    def _wrap_arrays(features: np.ndarray, labels: np.ndarray) -> SourceData:
        raw = RawArrays({"features": features.astype(np.uint8), "label": labels.astype(np.uint8)}, "the digits")
        return SourceData({"train": raw}, image_shape=(8, 8, 1), preprocessing=Preprocessing(brightest=16))


def read_idx(path: Path, max_rows: int | None = None) -> np.ndarray:
    """Read an IDX file, which may be gzipped whatever its suffix."""
    with report_read_errors(path, "an IDX file", zlib.error), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_TYPES or not 1 <= magic[3] <= 4:
            raise SpecError(f"{path} is not an IDX file", "point to files in MNIST's format")
        sides = file.read(4 * magic[3])
        shape = np.frombuffer(sides.ljust(4 * magic[3], b"\0"), ">u4").tolist()
        shape[0] = min(shape[0], max_rows or shape[0])
        dtype = np.dtype(IDX_TYPES[magic[2]])
        size = prod(shape) * dtype.itemsize
        require_memory(size, f"the array that {path} declares", "check that the file is complete, or convert it to npy")
        body = file.read(size)
        if not size or len(body) < size or (not max_rows and file.read(1)):
            raise SpecError(f"{path} does not hold the array of {tuple(shape)} that it declares", "fetch it again")
        return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def find_files(directory: str | Path, pattern: str) -> list[Path]:
    """Return the files whose names match `pattern`, in `directory` or else in its subdirectories."""
    with report_read_errors(directory, "the directory that holds the files"):
        entries = sorted(Path(directory).iterdir())
        for level in (entries, sorted(Path(directory).glob("*/*"))):
            matches = [path for path in level if re.fullmatch(pattern, path.name.lower()) and path.is_file()]
            if matches := [path for path in matches if not path.name.startswith(".")]:
                return matches
    return []


def find_idx_file(directory: str | Path, split: str, content: str) -> Path | None:
    """Return the file with the `content` (images or labels) of `split`. A gzipped copy is no duplicate."""
    stems = "train" if split == "train" else "(t10k|test)"
    matches = find_files(directory, rf"(.*[-_.])?{stems}[-_.]{content}([-_.]idx.*)?(\.gz)?")
    if len({re.sub(r"\W|_|gz$", "", str(path)) for path in matches}) > 1:
        cause = f"{directory} holds several sets of {split} {content}: {matches[0].name} and {matches[-1].name}"
        raise SpecError(cause, "keep one set in a directory")
    return matches[0] if matches else None


@SOURCES.add("idx")
class Idx(Source):
    paths: ClassVar[tuple[str, ...]] = ("path",)
    path: PathText

    def load(self, history: History = NO_HISTORY) -> SourceData:
        return self._read_rows(None)

    def load_sample(self) -> SourceData:
        return self._read_rows(1)

    def _read_rows(self, max_rows: int | None) -> SourceData:
        raw_splits = {}
        with inside("path"):
            for split in ("train", "test"):
                files = {
                    "image": find_idx_file(self.path, split, "images"),
                    "label": find_idx_file(self.path, split, "labels"),
                }
                if not files["image"] and (split == "train" or files["label"]):
                    hint = (
                        "point to a directory with train-images-idx3-ubyte and train-labels-idx1-ubyte, zipped or not"
                    )
                    raise SpecError(f"{self.path} holds no {split} images", hint)
                if arrays := {name: read_idx(path, max_rows) for name, path in files.items() if path}:
                    raw_splits[split] = RawArrays(arrays, f"{self.path} ({split})")
            images = raw_splits["train"].arrays["image"]
            if len({raw.arrays["image"].dtype for raw in raw_splits.values()}) > 1:
                raise SpecError(f"the images in {self.path} differ in their type", "save both sets alike")
        shape = (*images.shape[1:], 1)[:3] if images.ndim > 2 else ()
        known = Preprocessing(brightest=255 if images.dtype == np.uint8 else None)
        return SourceData(raw_splits, image_shape=shape, preprocessing=known)


def read_cifar(paths: list[Path], max_rows: int | None = None) -> RawArrays:
    """Each record is a label, then a red, a green and a blue plane."""
    batches = []
    for path in paths:
        with report_read_errors(path, "a CIFAR-10 batch"):
            if not (size := path.stat().st_size) or size % CIFAR_RECORD:
                cause = f"{path} has {size} bytes, which is not a whole number of records of {CIFAR_RECORD}"
                raise SpecError(cause, "fetch the binary version of CIFAR-10 again")
            batches.append(np.fromfile(path, np.uint8, CIFAR_RECORD * max_rows if max_rows else -1))
    records = np.concatenate(batches).reshape(-1, CIFAR_RECORD)
    images = np.stack(np.split(records[:, 1:], 3, axis=1), axis=-1).reshape(-1, *CIFAR_SHAPE)
    return RawArrays({"image": images, "label": records[:, 0].copy()}, str(paths[0].parent if paths[1:] else paths[0]))


@SOURCES.add("cifar10")
class Cifar10(Idx):
    def _read_rows(self, max_rows: int | None) -> SourceData:
        with inside("path"):
            files = {split: find_files(self.path, pattern) for split, pattern in CIFAR_FILES.items()}
            if not files["train"]:
                hint = "unpack the binary version of CIFAR-10 there, as the Python version holds pickles"
                raise SpecError(f"{self.path} holds no data_batch_1.bin", hint)
            raw_splits = {split: read_cifar(paths, max_rows) for split, paths in files.items() if paths}
            names = None
            for path in find_files(self.path, r"batches\.meta\.txt"):
                with report_read_errors(path, "a list of class names"):
                    names = [name for line in path.read_text("utf-8-sig").splitlines() if (name := line.strip())]
        return SourceData(
            raw_splits, image_shape=CIFAR_SHAPE, preprocessing=Preprocessing(brightest=255, class_names=names)
        )
