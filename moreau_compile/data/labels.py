"""Normalizes and matches labels, categories and column names."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np


def normalize_label(label: str) -> str:
    """Remove differences of Unicode form and whitespace, and a final period."""
    label = re.sub(r"[\s\x00-\x1f\u200b\ufeff]+", " ", unicodedata.normalize("NFKC", label)).strip()
    return re.sub(r"(?<=\w)\.$", "", label)


def fold_label(label: str) -> str:
    return normalize_label(label).casefold()


@lru_cache(2**16)
def normalize_column_name(name: str) -> str:
    return fold_label(name.replace("_", " "))


def format_label(label: Any) -> str:
    """Return the text of `label`, which is the same for `1` and `1.0`."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def format_list(items: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `items` with commas, and mark any omission."""
    return ", ".join("…" if index == max_count else item for index, item in enumerate(islice(items, max_count + 1)))


def match_labels(labels: Sequence[str], known: Sequence[str], keep_case: bool = False, by_value: bool = False) -> Any:
    """Return the index in `known` of each label's closest spelling, or −1. With `by_value`, `1` matches `01`."""

    def get_value(label: str) -> str | float:
        if by_value and re.fullmatch(r"[+-]?\d*\.?\d+([eE][+-]?\d+)?", label):
            return float(label)
        return re.sub(r"(?<=\d)\.0+$", "", label)

    keys: list[Callable[[str], Any]] = [str, normalize_label, str if keep_case else fold_label, get_value]
    matches = np.full(len(labels), -1, np.int32)
    for key in keys:
        if unmatched := np.flatnonzero(matches < 0).tolist():
            indices = {key(label): index for index, label in enumerate(known)}
            matches[unmatched] = [indices.get(key(labels[index]), -1) for index in unmatched]
    return matches


def encode_labels(labels: np.ndarray, classes: list[str]) -> np.ndarray:
    """Return the index in `classes` of each entry of `labels`, or −1."""
    distinct, codes = np.unique(labels, return_inverse=True)
    return match_labels(list(map(format_label, distinct.tolist())), classes)[codes].reshape(labels.shape)
