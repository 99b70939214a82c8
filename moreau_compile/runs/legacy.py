"""Accepts the spec of a run of release 0.1.0 for resuming, where the current release would refuse it for a new run."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from moreau_compile.errors import SpecError
from moreau_compile.graph.existing_run import assume_existing_run
from moreau_compile.runs import folder as files
from moreau_compile.runs.history import is_legacy_run, list_legacy_cells


def accept_legacy_specs(directory: str | os.PathLike[str] | None, resume: bool) -> AbstractContextManager[None]:
    """Return a context that loads specs as release 0.1.0 did, if a run or sweep of that release may be resumed.

    Args:
        directory: The output directory, or None for the model's latest one, which only its spec can name.
        resume: Whether the directory is to be resumed.
    """
    for candidate in () if not resume else [Path(directory)] if directory else files.RUNS.glob("*"):
        with suppress(SpecError):
            if is_legacy_run(candidate) or list_legacy_cells(candidate):
                return assume_existing_run()
    return nullcontext()
