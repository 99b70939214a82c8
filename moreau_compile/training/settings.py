"""A spec's `train` section."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import model_validator

from moreau_compile.errors import SpecError
from moreau_compile.settings import Count, Fraction, Natural, Settings, choice

DEFAULT_STEPS = 100
DEFAULT_EPOCHS = 10
DEFAULT_BATCH_SIZE = 128


class Train(Settings):
    epochs: Count | None = None
    """Passes over the training rows. By default 10, or 100 steps for a full-batch problem."""
    steps: Count | None = None
    batch_size: Count | None = None
    """By default 128, or all rows under `alpha: auto`."""
    seed: Natural = 0
    tol: Fraction | None = None
    """A full-batch problem has converged when a Newton step would lower the cost by less than this fraction of it."""
    log_every: Count | None = None
    """Steps between records in metrics.jsonl. By default a run has about 100."""
    evaluate_every: Count | None = None
    """Steps between evaluations on the validation and test rows. By default at most 10 in a run, or one an
    epoch where the run keeps its best weights."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default there is one a minute."""
    monitor: Annotated[str, choice("loss", "accuracy", "macro_f1", "rmse", "mae", "r2")] = "loss"
    """The metric on the validation rows that says which weights are best."""
    patience: Count | None = None
    """Stop after this many evaluations in a row that are no better than the best."""
    keep: Annotated[str, choice("best", "last")] | None = None
    """The weights that the run ends with. By default `best` with `patience`, and otherwise `last`."""
    start_from: Path | None = None
    """A run directory or a .safetensors file. Its weights and running statistics replace those of the same names."""
    devices: Count = 1
    """How many devices, over all hosts, share each batch."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.epochs and self.steps:
            raise SpecError("both epochs and steps are given", "keep one of them", "steps")
        return self

    @property
    def keeps_best(self) -> bool:
        return self.keep == "best" if self.keep else self.patience is not None
