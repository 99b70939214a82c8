"""Writes what the loop reports into a run folder. With several hosts, only the first one's does."""

import logging
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from moreau_compile.compiler.lowering import Arguments
from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.loading import dumps
from moreau_compile.runs import folder as files
from moreau_compile.runs.changes import manifest_of
from moreau_compile.runs.checkpoint import Checkpoint, save_checkpoint
from moreau_compile.runs.files import as_json, write, writing
from moreau_compile.runs.finished import Run
from moreau_compile.runs.history import serialize_row_keys
from moreau_compile.runs.owned_files import OwnedFiles
from moreau_compile.runs.weights import serialize_weights
from moreau_compile.training.hosts import is_first_process
from moreau_compile.training.loop import Listener
from moreau_compile.training.position import Position
from moreau_compile.training.records import Record
from moreau_compile.training.trainer import Trainer

BEST_FILES = (f"{files.BEST}/{files.WEIGHTS}", f"{files.BEST}/{files.BUFFERS}")
RUN_FILES = (
    files.SPEC,
    files.PREPROCESSING,
    files.ROWS,
    files.SUMMARY,
    files.REPORT,
    files.WEIGHTS,
    files.BUFFERS,
    *BEST_FILES,
)
"""The files that a resumed run replaces. The checkpoint, which it reads first, verifies itself and metrics.jsonl."""
_MLIR_MAGIC = b"ML\xefR"


class Display:
    """What a run shows as it goes. This one is quiet."""

    def say(self, message: str) -> None:
        """Something that the user should know."""

    def warn(self, message: str) -> None:
        """Show a message that the user needs even without progress output."""
        self.say(message)

    def advanced(self, step: int, steps: int, records: list[Record]) -> None:
        """A few times a second, with the records that have been completed since."""


class LoggingDisplay(Display):
    """Shows no progress, and sends warnings to the `moreau_compile` logger."""

    def warn(self, message: str) -> None:
        logging.getLogger("moreau_compile").warning(message)


def serialize_records(records: list[Record]) -> bytes:
    return "".join(map(as_json, records)).encode()


class Recorder(Listener):
    def __init__(self, folder: Path, trainer: Trainer, display: Display, records: list[Record]) -> None:
        self.folder, self.trainer, self.display, self.records = folder, trainer, display, records
        self.writes = is_first_process()
        self.signals: list[int] = []
        self.owned_files = OwnedFiles(folder, RUN_FILES if self.writes else ())
        self.records_checksum = 0

    def begin(self, graph: Graph, takes_steps: bool) -> None:
        """Write the files that describe the run, and remove those that describe its previous end.

        Records that came after the checkpoint are dropped, since those steps are about to be taken again.

        Args:
            graph: The graph as it is run now.
            takes_steps: False where a finished run is resumed with nothing left to do.
        """
        if not self.writes:
            return
        if takes_steps:
            self._archive_export()
        self.owned_files.delete_files([files.SUMMARY, files.REPORT])
        self.owned_files.unlist_file(files.METRICS)
        self.owned_files.entries = manifest_of(graph, self.trainer)
        contents = {}
        # A graph that holds code has no spec.
        with suppress(SpecError):
            contents[files.SPEC] = dumps(graph).encode()
        if self.trainer.dataset:
            contents[files.PREPROCESSING] = self.trainer.dataset.preprocessing.to_json().encode()
            if not self.trainer.dataset.history.is_legacy:
                contents[files.ROWS] = serialize_row_keys(self.trainer.dataset)
        self.owned_files.write_files(contents)
        write(self.folder / files.METRICS, lines := serialize_records(self.records))
        self.records_checksum = zlib.crc32(lines)

    def _archive_export(self) -> None:
        """Rename an export of the previous weights, so that it is neither lost nor taken for the current model."""
        with writing(path := self.folder / files.EXPORT):
            if path.is_file() and _MLIR_MAGIC in path.read_bytes():
                candidates = (path.with_stem(f"{path.stem}-outdated-{index}") for index in count(1))
                archive = path.rename(next(candidate for candidate in candidates if not os.path.lexists(candidate)))
                self.display.warn(f"{path} holds the previous weights, and is now {archive.name}; export the run again")

    def advanced(self, step: int, steps: int, records: list[Record]) -> None:
        self.records += records
        self._append(records)
        self.display.advanced(step, steps, records)

    def inspect(self, arguments: Callable[[], Arguments]) -> Record:
        return {}

    def save(self, position: Position) -> None:
        if self.writes:
            # The checkpoint counts the records, so they reach the disk first.
            self._append([], sync=True)
            checkpoint = Checkpoint(position, len(self.records), self.records_checksum)
            save_checkpoint(self.folder / files.CHECKPOINT, checkpoint)

    def wants_to_stop(self) -> bool:
        return bool(self.signals)

    def end(self, run: Run, position: Position, finished: bool) -> None:
        if not self.writes:
            return
        contents = {files.METRICS: (self.folder / files.METRICS).read_bytes()}
        if position.best:
            statistics = {key: position.best.buffers[key] for key in run.buffers}
            best_contents = serialize_weights(position.best.weights, statistics)
            contents |= {f"{files.BEST}/{name}": content for name, content in best_contents.items()}
        elif finished:
            self.owned_files.delete_files(BEST_FILES)
        if finished:
            contents |= (final_contents := serialize_weights(run.weights, run.buffers))
            if not self.owned_files.has_contents(final_contents):
                self._archive_export()
        # The summary comes last, since it marks the run as ended.
        self.owned_files.write_files(contents | {files.SUMMARY: as_json(run.summary, 2).encode()})

    def _append(self, records: list[Record], sync: bool = False) -> None:
        if self.writes and (records or sync):
            with writing(path := self.folder / files.METRICS), path.open("ab") as file:
                file.write(lines := serialize_records(records))
                self.records_checksum = zlib.crc32(lines, self.records_checksum)
                if sync:
                    os.fsync(file.fileno())
