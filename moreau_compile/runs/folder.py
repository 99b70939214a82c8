"""What a run folder holds, and the rule that one run alone writes to it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moreau_compile.errors import SpecError, first_line
from moreau_compile.runs.checksums import compute_file_checksum, compute_json_checksum
from moreau_compile.runs.files import PARTIAL

FORMAT = 1
"""Raise this when an older release would misread a folder, and go on reading every earlier format."""
RUNS = Path("runs")

MANIFEST = "run.json"
"""Written first. It lists the other files with their checksums."""
SPEC = "spec.yaml"
PREPROCESSING = "preprocessing.json"
ROWS = "rows.safetensors"
METRICS = "metrics.jsonl"
CHECKPOINT = "checkpoint.npz"
SUMMARY = "summary.json"
WEIGHTS = "weights.safetensors"
BUFFERS = "buffers.safetensors"
BEST = "best"
EXPORT = "model.jax"
LOCK = ".lock"
REPORT = "report.html"
CELLS = "cells"
"""The subdirectory of a sweep that holds its runs."""

FINISHED = ("completed", "converged", "early_stopped")
UNFINISHED = ("interrupted", "diverged", "unbounded")


def _numbered(name: str) -> tuple[str, dict[int, Path]]:
    """A model's name as it is safe in a path, and its earlier folders by number."""
    stem = re.sub(r"[^\w-]+", "-", name).strip("-")[:80] or "model"
    endings = {path.name.removeprefix(f"{stem}-"): path for path in RUNS.glob(f"{stem}-*")}
    return stem, {int(ending): path for ending, path in endings.items() if ending.isdecimal()}


def fresh_folder(name: str) -> Path:
    """Make the next of runs/NAME-1, runs/NAME-2, …. Two processes never get the same one."""
    with _making(RUNS):
        RUNS.mkdir(exist_ok=True)
        stem, earlier = _numbered(name)
        for number in count(max(earlier, default=0) + 1):
            try:
                (folder := RUNS / f"{stem}-{number}").mkdir()
                break
            except FileExistsError:
                continue
    return folder


def latest_folder(name: str) -> Path:
    stem, earlier = _numbered(name)
    if not earlier:
        raise SpecError(f"there is no {RUNS / stem}-… to resume", "name the run's folder with --out")
    return earlier[max(earlier)]


def check_free(folder: Path, resume: bool, kind: str = "run") -> None:
    """Refuse a folder that holds anything, unless it is a run, or a sweep, that is to be resumed."""
    with _making(folder):
        held = [path for path in folder.iterdir() if not _is_scrap(path, kind)] if folder.exists() else []
    cause, hint = f"{folder} holds files that are not a {kind}'s", "name a new or an empty directory"
    if held and not (folder / f"{kind}.json").exists():
        raise SpecError(cause, hint)
    if held:
        try:
            _parse_manifest(folder, kind)
        except SpecError as error:
            raise SpecError(f"{cause}, or {error.faults[0].cause}", f"{hint}, or {error.faults[0].remedy}") from None
    if held and not resume:
        raise SpecError(f"{folder} already holds a {kind}", "name another folder, or add --resume to go on with it")


def _is_scrap(path: Path, kind: str) -> bool:
    """What a run leaves if it is killed before it has written anything."""
    return path.name in (LOCK, f".{kind}.json{PARTIAL}")


@contextmanager
def claimed(folder: Path, resume: bool, kind: str = "run") -> Iterator[None]:
    """Hold the folder against other runs. The system lets go of it however this process ends."""
    check_free(folder, resume, kind)
    lock = FileLock(folder / LOCK, timeout=0)
    with _making(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise SpecError(f"another {kind} is writing to {folder}", "wait for it, or name another folder") from None
    try:
        check_free(folder, resume, kind)
        yield
    finally:
        lock.release()


@contextmanager
def _making(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(f"cannot use {folder} as a folder: {error.strerror}", "name another with --out") from None


@contextmanager
def intact(path: Path, remedy: str = "restore it from a copy, or train again") -> Iterator[None]:
    """Turn a failure to read one of a run's files into a fault that names it."""
    try:
        yield
    except SpecError:
        raise
    except FileNotFoundError:
        raise SpecError(f"{path} does not exist", remedy) from None
    # A damaged archive fails in many ways, and they all mean the same to the user.
    except Exception as error:
        raise SpecError(f"{path} is damaged: {first_line(error)}", remedy) from error


def read_json(path: Path) -> dict[str, Any]:
    with intact(path):
        return dict(json.loads(path.read_bytes()))


def checksum(text: str | bytes) -> str:
    """Return the checksum of the values in the JSON `text`, whatever its whitespace and line endings."""
    return compute_json_checksum(json.loads(text))


def verify_file(directory: Path, name: str) -> None:
    """Raise `SpecError` if the run's manifest lists the file `name`, and it is missing or has another checksum."""
    _verify_checksum(directory, name, _parse_manifest(directory, "run"))


def _verify_checksum(directory: Path, name: str, manifest: dict[str, Any]) -> None:
    expected, path = manifest.get("files", {}).get(name), directory / name
    if expected is None or (None in expected and not path.exists()):
        return
    hint = "restore it from a copy, or train again"
    if name == SPEC:
        hint = "restore it; only `train`, `optimizer` and the data's paths may be edited in place"
    with intact(path, hint):
        if compute_file_checksum(name, path.read_bytes()) not in expected:
            raise ValueError(f"it does not have the checksum in {MANIFEST}")


def read_summary(folder: Path) -> dict[str, Any]:
    verify_file(folder, SUMMARY)
    summary = read_json(folder / SUMMARY)
    with intact(folder / SUMMARY):
        if summary["status"] not in (*FINISHED, *UNFINISHED):
            raise ValueError("its status is unknown")
        # The task decides what a prediction's columns are.
        classifies = summary.get("task") == "classification"
        if summary["status"] in FINISHED and classifies != ("train_accuracy" in summary):
            raise ValueError("its task does not fit its metrics")
    return summary


def read_manifest(directory: Path, kind: str = "run") -> dict[str, Any]:
    """Return the verified contents of run.json or sweep.json. A run's spec.yaml is verified too.

    Args:
        directory: A run or sweep directory.
        kind: "run" or "sweep".
    """
    manifest = _parse_manifest(directory, kind)
    _verify_checksum(directory, SPEC, manifest)
    return manifest


def has_manifest(directory: Path, kind: str = "run") -> bool:
    """Return whether `directory` has an undamaged run.json or sweep.json that this package wrote."""
    try:
        _parse_manifest(directory, kind)
    except SpecError:
        return False
    return True


def _parse_manifest(directory: Path, kind: str) -> dict[str, Any]:
    if not (path := directory / f"{kind}.json").is_file():
        raise SpecError(f"{directory} is not a {kind} folder", f"name the folder that `moreau-compile {kind}` wrote")
    manifest = read_json(path)
    with intact(path):
        has_checksum = "files" in manifest or "checksum" in manifest
        entries = {key: value for key, value in manifest.items() if key != "checksum"}
        if has_checksum and manifest.get("checksum") != compute_json_checksum(entries):
            raise ValueError("it does not match its own checksum")
        if isinstance(version := manifest.get("format"), int) and version > FORMAT:
            cause = f"{directory} has format {version}, and this release reads up to {FORMAT}"
            raise SpecError(cause, "upgrade moreau-compile")
        if not has_checksum and not _is_unlisted_manifest(directory, kind, manifest):
            raise ValueError(f"it lacks the entries of a {kind}")
    return manifest


def _is_unlisted_manifest(directory: Path, kind: str, manifest: dict[str, Any]) -> bool:
    """Return whether release 0.1.0, which stored no list of files and no checksum, wrote `manifest`."""
    if kind == "run":
        return manifest.get("format") == 1 and {"train.seed", "train.batch_size", "optimizer.name"} <= manifest.keys()
    # Any program might write this sweep.json, so the proof is a run beside it.
    return manifest == {"format": 1} and any(map(has_manifest, directory.glob(f"{CELLS}/*")))


def read_records(folder: Path, most: int | None = None) -> list[dict[str, Any]]:
    """Return the first `most` records, or else all of them, verified. A line that a kill cut short is left out."""
    if most is None:
        verify_file(folder, METRICS)
    with intact(folder / METRICS):
        records = [json.loads(line) for line in (folder / METRICS).read_bytes().split(b"\n")[:-1][:most]]
        if not all(isinstance(record[key], int | float) for record in records for key in ("step", "seconds")):
            raise ValueError("a record has no step or no time")
    return records
