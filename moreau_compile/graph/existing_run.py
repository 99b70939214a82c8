"""Marks the graphs of existing runs, which must open even if a new run of the same spec would be refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_existing_run: ContextVar[bool] = ContextVar("is_existing_run", default=False)


@contextmanager
def assume_existing_run() -> Iterator[None]:
    """Let the graphs created in this block use probabilities as logits, and have masks that cannot be tracked."""
    token = is_existing_run.set(True)
    try:
        yield
    finally:
        is_existing_run.reset(token)
