"""Sequences: plain text for character models, and two generated tasks that need a long memory."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np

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
from moreau_compile.settings import Count, Fraction

CODE_POINTS = 0x110000


def read_characters(path: str | Path, vocabulary: list[str] | None) -> tuple[np.ndarray, list[str]]:
    """Return each character's id and the vocabulary, which defaults to the text's sorted characters."""
    with report_read_errors(path, "a text file"):
        require_memory(12 * Path(path).stat().st_size, f"reading {path}", "save its ids as an npy file")
        text = Path(path).read_text("utf-8-sig")
    points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    vocabulary = vocabulary or sorted(set(text))
    lookup = np.full(CODE_POINTS, -1, np.int32)
    lookup[[ord(character) for character in vocabulary]] = np.arange(len(vocabulary))
    ids = lookup[points]
    if len(ids) and ids.min() < 0:
        position = int(ids.argmin())
        line = text.count("\n", 0, position) + 1
        raise SpecError(f"{path}, line {line}: {text[position]!r} is not in the run's vocabulary", "remove it")
    return ids, vocabulary


@SOURCES.add("text")
class Text(Source):
    """Windows of character ids. The target at each position is the next character."""

    paths: ClassVar[tuple[str, ...]] = ("path",)
    is_sequential: ClassVar[bool] = True

    path: PathText
    length: Count = 64
    stride: Count | None = None
    """By default the length, so that windows do not overlap."""

    def load(self, history: History = NO_HISTORY) -> SourceData:
        with inside("path"):
            ids, vocabulary = read_characters(self.path, (history.preprocessing or Preprocessing()).vocabulary)
        known = Preprocessing(vocabulary=vocabulary, class_names=vocabulary)
        return SourceData({"train": self.build_windows(ids, self.path)}, preprocessing=known)

    def build_windows(self, ids: np.ndarray, origin: str) -> RawArrays:
        if len(ids) <= self.length:
            cause = f"{origin} has {len(ids)} characters, and one window takes {self.length + 1}"
            raise SpecError(cause, "use a longer text, or lower `length`", "length")
        windows = np.lib.stride_tricks.sliding_window_view(ids, self.length + 1)[:: self.stride or self.length]
        return RawArrays({"tokens": windows[:, :-1], "next": windows[:, 1:]}, f"{origin} at `length: {self.length}`")

    def split_rows(self, raw: RawArrays, *arguments: Any, **options: Any) -> dict[str, np.ndarray]:
        """Windows that would predict characters of the next split are left out."""
        rows, origin = super().split_rows(raw, *arguments, **options), raw.origin
        overlapping, start = (self.length - 1) // (self.stride or self.length), None
        for name in filter(rows.__contains__, ("test", "validation", "train")):
            if start is not None:
                rows[name] = rows[name][rows[name] < start - overlapping]
            if not len(rows[name]):
                raise SpecError(f"{origin} is too short for a {name} split", "use a longer text, or a larger `stride`")
            start = rows[name][0]
        return rows


class GeneratedTask(Source):
    """Examples that are generated from `seed`."""

    length: Count = 100
    examples: Count = 20_000
    test: Fraction | None = 0.1
    min_length: ClassVar[int]

    def generate(self, random: np.random.RandomState, size: int) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def load(self, history: History = NO_HISTORY) -> SourceData:
        return self._generate_rows(self.examples)

    def load_sample(self) -> SourceData:
        return self._generate_rows(1)

    def _generate_rows(self, size: int) -> SourceData:
        if self.length < self.min_length:
            raise SpecError(f"a length of {self.length} is too short", f"use at least {self.min_length}", "length")
        require_memory(24 * size * self.length, "the examples", "lower `examples` or `length`", "examples")
        # Not the stream that splits the rows.
        arrays = self.generate(np.random.RandomState([self.seed, 1]), size)
        return SourceData({"train": RawArrays(arrays, f"the {self.label} task")})


@SOURCES.add("temporal_order")
class TemporalOrder(GeneratedTask):
    """Six one-hot symbols. Two early positions hold symbol 0 or 1, the rest are noise, and the label is the pair."""

    min_length: ClassVar[int] = 10

    def generate(self, random: np.random.RandomState, size: int) -> dict[str, np.ndarray]:
        symbols = random.randint(2, 6, (size, self.length), np.uint8)
        pair = random.randint(0, 2, (2, size), np.uint8)
        for tenth, symbol in zip((1, 4), pair, strict=True):
            positions = random.randint(tenth * self.length // 10, (tenth + 1) * self.length // 10, size, np.int32)
            symbols[np.arange(size), positions] = symbol
        return {"sequence": symbols[..., None] == np.arange(6), "label": 2 * pair[0] + pair[1]}


@SOURCES.add("adding")
class Adding(GeneratedTask):
    """Each step has a number in [0, 1) and a mark. The target is the sum of the two marked ones, one in each half."""

    min_length: ClassVar[int] = 2

    def generate(self, random: np.random.RandomState, size: int) -> dict[str, np.ndarray]:
        steps = np.zeros((size, self.length, 2), np.float32)
        steps[..., 0] = random.random_sample((size, self.length))
        for low, high in ((0, self.length // 2), (self.length // 2, self.length)):
            steps[np.arange(size), random.randint(low, high, size, np.int32), 1] = 1
        return {"sequence": steps, "sum": np.einsum("ij,ij->i", steps[..., 0], steps[..., 1], dtype=float)}
