"""A recorder that also looks inside the nodes, and ends by writing report.html."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import jax

from moreau_compile.compiler.lowering import Arguments
from moreau_compile.compiler.probe import Probed, dynamics, measured, quick_compile, sample
from moreau_compile.errors import first_line
from moreau_compile.runs.finished import Run
from moreau_compile.runs.folder import REPORT
from moreau_compile.runs.recorder import Display, Recorder
from moreau_compile.training.position import Position
from moreau_compile.training.records import Record
lazy from moreau_compile.report.run_page import RunPage

FREE_SECONDS, SHARE_OF_TIME = 1.0, 0.05
"""Evaluations go without a probe while probes have taken longer than this, plus this share of the run."""


@contextmanager
def optional(what: str, display: Display) -> Iterator[None]:
    """For work that must never cost the user a result, whatever goes wrong in it."""
    try:
        yield
    except Exception as error:
        display.say(f"{what} failed, and the results are not affected: {first_line(error)}")


class Reporter(Recorder):
    executable: jax.stages.Compiled | None = None
    is_broken = False
    probe_seconds = 0.0
    compiled_at = 0.0

    def inspect(self, arguments: Callable[[], Arguments]) -> Record:
        allowed = FREE_SECONDS + SHARE_OF_TIME * (time.perf_counter() - self.compiled_at)
        probed = self._probe(arguments) if self.writes and self.probe_seconds <= allowed else None
        return {"nodes": probed.nodes} if probed else {}

    def _probe(self, arguments: Callable[[], Arguments]) -> Probed | None:
        if self.is_broken:
            return None
        with optional("looking inside the nodes", self.display):
            start, given = time.perf_counter(), arguments()
            if self.executable is None:
                lowered = jax.jit(partial(sample, self.trainer.lowering)).lower(given)
                with ThreadPoolExecutor(1) as helper:
                    # XLA compiles without Python's lock, so resolve the lazy import of matplotlib meanwhile.
                    helper.submit(lambda: RunPage)
                    self.executable = lowered.compile(compiler_options=quick_compile())
                start = self.compiled_at = time.perf_counter()
            probed = measured(self.trainer.lowering.layout, jax.device_get(self.executable(given)))
            self.probe_seconds += time.perf_counter() - start
            return probed
        self.is_broken = True
        return None

    def end(self, run: Run, position: Position, finished: bool) -> None:
        super().end(run, position, finished)
        if self.writes:
            with optional("writing the report", self.display):
                self._report(run, position)

    def _report(self, run: Run, position: Position) -> None:
        trainer, records, paths = self.trainer, self.records, {}
        weights = jax.device_get(run.weights)

        def arguments() -> Arguments:
            controls = trainer.controls(run.graph, trainer.course(run.graph))
            return trainer.arguments(position.state._replace(weights=weights), controls)

        # A run that failed before its first evaluation is the one whose nodes most need a look.
        unseen = "error" in run.summary and not any("nodes" in record for record in records)
        # Whoever interrupts a run does not want to wait for a compile.
        may_probe = self.executable or position.status != "interrupted"
        if may_probe and (unseen or dynamics(trainer.lowering.layout)) and (probed := self._probe(arguments)):
            first = {"step": int(position.state.step), "nodes": probed.nodes}
            records, paths = [first] * unseen + records, probed.paths

        page = RunPage(run.graph, trainer.lowering, trainer.batches.size, run.summary, records, weights, paths).page()
        self.owned_files.write_files({REPORT: str(page).encode()})
        for failure in page.failures:
            self.display.say(f"in the report, {failure}")
