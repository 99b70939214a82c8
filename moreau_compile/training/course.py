"""A `train` section with its defaults worked out for some data: how long a run is, and where it pauses."""

import math
from dataclasses import dataclass

from moreau_compile.compiler.unfold import unfold
from moreau_compile.data import Dataset, Source
from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.settings import LARGEST_COUNT
from moreau_compile.training.batch_statistics import validate_single_row_batches
from moreau_compile.training.batches import Batches
from moreau_compile.training.optimizer import Optimizer
from moreau_compile.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, DEFAULT_STEPS, Train

RECORDS = 100
EVALUATIONS = 10
LONGEST_RECORD = 10_000
"""In steps, by default."""
_NEEDS_SAME_ROWS = "compares the costs of steps, so all must see the same rows"


def train_of(graph: Graph) -> Train:
    return Train.read(graph.sections.get("train", {}))


def optimizer_of(graph: Graph) -> Optimizer:
    return Optimizer.read(graph.sections.get("optimizer", {}))


def _list_full_batch_features(graph: Graph) -> list[str]:
    features = {"`alpha: auto`": graph.method.alpha == "auto", "`tol`": train_of(graph).tol is not None}
    return [feature for feature, is_used in features.items() if is_used]


def validate_batching(graph: Graph, batch_size: int | None) -> None:
    """Raise `SpecError` for batch settings that are wrong whatever the data holds.

    Args:
        graph: The graph with its sections.
        batch_size: The rows in a full batch, or None if that depends on the data.
    """
    source = graph.sections.get("data")
    if not (source or graph.given) and train_of(graph).devices > 1:
        raise SpecError("devices share the rows of a batch, and there is no data", "remove it", "train", "devices")
    if isinstance(source, Source) and (source.flip or source.crop):
        for feature in _list_full_batch_features(graph):
            raise SpecError(f"{feature} {_NEEDS_SAME_ROWS}", "remove `flip` and `crop`", "data")
    if batch_size == 1:
        validate_single_row_batches(unfold(graph))


def validate_early_stopping(train: Train, has_validation_rows: bool) -> None:
    """Raise `SpecError` if `train` selects the best weights and `has_validation_rows` is false."""
    if (train.patience or train.keeps_best) and not has_validation_rows:
        cause = "there are no validation rows to tell which weights are best"
        raise SpecError(cause, "add `validation: 0.1` to `data`", "train", "patience" if train.patience else "keep")


def batches_of(graph: Graph, dataset: Dataset | None) -> Batches:
    train, adapts = train_of(graph), graph.method.alpha == "auto"
    if dataset is None:
        validate_batching(graph, None)
        return Batches(1, 1)
    rows = len(dataset.train)
    batches = Batches(rows, min(rows, train.batch_size or (rows if adapts else DEFAULT_BATCH_SIZE)), train.devices)
    for feature in () if batches.is_full else _list_full_batch_features(graph):
        remedy = f"raise batch_size from {batches.size} to {rows}, or do without {feature}"
        raise SpecError(f"{feature} {_NEEDS_SAME_ROWS}", remedy, "train", "batch_size")
    validate_batching(graph, batches.size)
    return batches


@dataclass(frozen=True)
class Course:
    train: Train
    steps: int
    log_every: int
    evaluate_every: int

    @classmethod
    def of(cls, train: Train, batches: Batches, dataset: Dataset | None) -> Course:
        validate_early_stopping(train, bool(dataset and dataset.validation))
        epoch = batches.per_epoch
        steps = train.steps or epoch * (train.epochs or (DEFAULT_STEPS if batches.is_full else DEFAULT_EPOCHS))
        if steps > LARGEST_COUNT:
            raise SpecError(f"that is {steps:,} steps", f"take at most {LARGEST_COUNT:,}", "train", "epochs")

        held_out = sum(len(split or ()) for split in (dataset.validation, dataset.test)) if dataset else 0
        # A step costs about three forward passes, so this keeps evaluation near a tenth of the time.
        interval = max(math.ceil(steps / EVALUATIONS), math.ceil(3 * held_out / batches.size))
        if steps >= 3 * epoch:
            interval = epoch if train.patience or train.keeps_best else math.ceil(interval / epoch) * epoch
        log_every = train.log_every or min(max(steps // RECORDS, 1), LONGEST_RECORD)
        return cls(train, steps, log_every, train.evaluate_every or interval)

    def evaluates_at(self, step: int) -> bool:
        return step % self.evaluate_every == 0 or step == self.steps

    def next_pause(self, step: int) -> int:
        """The next step after which the loop must hand the weights back."""
        intervals = filter(None, (self.evaluate_every, self.train.checkpoint_every))
        return min(self.steps, *((step // every + 1) * every for every in intervals))
