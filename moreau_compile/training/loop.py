"""The loop around the compiled one: records, evaluations, early stopping and the moments to save."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from moreau_compile.compiler.lowering import Arguments
from moreau_compile.graph.graph import Graph
from moreau_compile.structure import PyTree
from moreau_compile.training.course import optimizer_of
from moreau_compile.training.failure import FAILED, Failure, find_failure, replay
from moreau_compile.training.hosts import largest_over_hosts, together
from moreau_compile.training.metrics import HIGHER_IS_BETTER
from moreau_compile.training.position import RUNNING, Best, Position, is_finite, to_devices, to_host
from moreau_compile.training.records import Log, Record
from moreau_compile.training.step import CONVERGED, State
from moreau_compile.training.trainer import Advance, Trainer

DISPATCH_SECONDS = 0.25
"""Long enough to hide Python's cost, and short enough for the progress bar and Ctrl-C."""
CHECKPOINT_SECONDS = 60
GROWTH_LIMIT = 1e6
STEPS_BEFORE_FAILURE = 20
"""So many get a record each, since one mean over them would not show how the loss grew."""


class Listener:
    """What the loop tells its surroundings. This one ignores all of it."""

    def advanced(self, step: int, steps: int, records: list[Record]) -> None:
        """A few times a second, with the records that have been completed since."""

    def inspect(self, arguments: Callable[[], Arguments]) -> Record:
        """At each evaluation: more entries for its record. `arguments()` gives the next step's."""
        return {}

    def save(self, position: Position) -> None:
        """Called only with a position from which the next step succeeds."""

    def wants_to_stop(self) -> bool:
        return False


class Training:
    """One run of a trainer, on a graph that it `fits`."""

    def __init__(self, trainer: Trainer, graph: Graph) -> None:
        self.trainer, self.course = trainer, trainer.course(graph)
        self.controls = trainer.controls(graph, self.course)
        self.schedule = optimizer_of(graph).schedule
        self.failure: Failure | None = None
        self.results: dict[str, float] = {}
        """The final evaluation, on every split."""
        self.evaluate_seconds = 0.0

    def first_position(self, change: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]] | None = None) -> Position:
        """`change` may put other weights and buffers in place of the fresh ones."""
        trainer, state = self.trainer, self.trainer.start(self.controls)
        if change:
            state = trainer.restart(self.controls, *trainer.devices.put(change(state.weights, state.buffers)))
        loss = trainer.evaluate.sample_loss(state.weights, state.buffers) * self._rows_in_a_loss
        # A loss that starts near zero may well rise to an ordinary size.
        return Position(to_host(state), GROWTH_LIMIT * max(abs(loss), 1) if math.isfinite(loss) else math.inf)

    @property
    def _rows_in_a_loss(self) -> int:
        return 1 if self.trainer.lowering.layout.mean else self.trainer.batches.size

    def run(self, start: Position, listener: Listener) -> Position:
        """Go on from `start` until the run ends, fails or is asked to stop."""
        trainer, self.listener = self.trainer, listener
        self.controls = self.controls._replace(ceiling=trainer.devices.put(trainer.real(start.ceiling)))
        self.good, self.now = start.state, start
        self.state, self.step = to_devices(start.state, trainer.devices), int(start.state.step)
        if start.status == RUNNING and self.step < self.course.steps:
            trainer.prepare(self.state, self.controls, self.course, self.step)
            self._take_steps()
        if not self.failure and self.now.status != "interrupted":
            self._finish()
        return self.now

    def _take_steps(self) -> None:
        course, stride, every = self.course, 1, self.course.train.checkpoint_every
        self.log = Log(self.trainer, course, self.schedule, self.step, self.now.unlogged)
        self._origin = time.perf_counter() - self.now.seconds
        saved_at = told_at = time.perf_counter()
        while True:
            advance, pace = self._dispatch(min(self.step + stride, course.next_pause(self.step)))
            clock = time.perf_counter()
            waits = clock - saved_at, clock - told_at
            pace, unsaved, untold, stop = largest_over_hosts(pace, *waits, self.listener.wants_to_stop())
            stride = max(1, min(int(DISPATCH_SECONDS / pace), 64 * stride))
            has_ended = advance.code in FAILED or self.now.status != RUNNING or self.step == course.steps
            saves = stop or (self.step % every == 0 if every else unsaved > CHECKPOINT_SECONDS)
            if has_ended or saves or untold > DISPATCH_SECONDS / 2:
                with together():
                    self.listener.advanced(self.step, course.steps, self.log.take())
                self.now, told_at = replace(self.now, unlogged=self.log.unlogged, seconds=self._seconds), clock
            if advance.code in FAILED:
                self._fail()
            elif saves and not has_ended:
                self._save()
                saved_at = time.perf_counter()
            if has_ended or self.failure:
                return
            # Where nothing could be saved the next step fails, and that is what to report.
            if stop and self.good.step == self.step:
                self.now = replace(self.now, status="interrupted")
                return

    def _dispatch(self, last: int) -> tuple[Advance, float]:
        """Take steps up to `last`, and evaluate if that is due. Also gives the seconds that a step took."""
        began = self._seconds
        self.state, advance = self.trainer.advance(self.state, self.controls, self.course, self.step, last)
        self.step, ended = advance.step, self._seconds
        self.log.add(advance, began, ended)
        if advance.code == CONVERGED:
            self.now = replace(self.now, status="converged")
        if advance.code in FAILED:
            for step in range(max(self.log.logged, self.step - STEPS_BEFORE_FAILURE), self.step):
                self.log.marks.setdefault(step + 1, {})
        elif advance.code == CONVERGED or self.course.evaluates_at(self.step):
            with self._evaluating():
                found = self._evaluate() | self.listener.inspect(self._next_arguments)
            self.log.marks[self.step] = {"evaluated": True} | found
        return advance, (ended - began) / len(advance.history)

    @property
    def _seconds(self) -> float:
        return time.perf_counter() - self._origin

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Stop the training clock."""
        start, compiling = time.perf_counter(), self.trainer.compile_seconds
        yield
        self._origin += (taken := time.perf_counter() - start)
        self.evaluate_seconds += taken - (self.trainer.compile_seconds - compiling)

    def _evaluate(self) -> Record:
        trainer, state, train, best = self.trainer, self.state, self.course.train, self.now.best
        found: Record = trainer.evaluate(state.weights, state.buffers, trainer.evaluate.held_out)
        if (value := found.get(f"validation_{train.monitor}")) is not None:
            sign = -1 if train.monitor in HIGHER_IS_BETTER else 1
            if sign * value < (sign * best.value if best else math.inf):
                best = Best(to_host(state.weights), to_host(state.buffers), self.step, value)
                self.now = replace(self.now, best=best, misses=0)
            else:
                self.now = replace(self.now, misses=self.now.misses + 1)
            if train.patience and self.now.misses >= train.patience and self.step < self.course.steps:
                self.now = replace(self.now, status="early_stopped")
        return found

    def _next_arguments(self) -> Arguments:
        return self.trainer.arguments(self.state, self.controls)

    def _save(self) -> None:
        state = to_host(self.state)
        if not is_finite(state):
            self._fail()
        # Finite weights can still be past saving, and they must not replace a checkpoint that is of use.
        elif replay(self.trainer, self.controls, self.course, state, self.step + 1)[1].code not in FAILED:
            self.good, self.now = state, replace(self.now, state=state)
            with together():
                self.listener.save(self.now)

    def _fail(self) -> None:
        self.failure = find_failure(self.trainer, self.controls, self.course, self.good, self.step)
        self.now = replace(self.now, status=self.failure.status)

    def _finish(self) -> None:
        trainer = self.trainer
        self.now = replace(self.now, state=to_host(self.state))
        self._origin = time.perf_counter()
        with self._evaluating():
            weights, buffers = trainer.devices.put((self.kept.weights, self.kept.buffers))
            self.results = trainer.evaluate(weights, buffers, trainer.evaluate.splits)
        loss = self.results["train_loss"] * self._rows_in_a_loss
        sound = is_finite(self.now.state) and math.isfinite(loss) and loss <= self.now.ceiling
        if not sound and self.step > self.good.step:
            self.results, self.now = {}, replace(self.now, state=self.good)
            self._fail()
            return
        with together():
            self.listener.save(self.now)
        if self.now.status == RUNNING:
            self.now = replace(self.now, status="completed")

    @property
    def kept(self) -> Best | State:
        """What holds the weights and buffers that the run ends with."""
        return self.now.best if self.course.train.keeps_best and self.now.best else self.now.state
