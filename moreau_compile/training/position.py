"""Where a run has got to: everything that it needs to go on exactly as if it had never stopped."""

from dataclasses import dataclass, field

import jax
import numpy as np

from moreau_compile.structure import PyTree
from moreau_compile.training.devices import Devices
from moreau_compile.training.step import State

RUNNING = "running"


@dataclass(frozen=True)
class Best:
    """The weights that have done best on the validation rows."""

    weights: PyTree
    buffers: PyTree
    step: int
    value: float


@dataclass(frozen=True)
class Position:
    """All of it is on the host."""

    state: State
    ceiling: float
    """A loss above this has diverged."""
    status: str = RUNNING
    seconds: float = 0.0
    unlogged: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """The history of the steps since the last record."""
    best: Best | None = None
    misses: int = 0
    """Evaluations since the best one."""


def is_key(leaf: PyTree) -> bool:
    """Some optimizers keep a random key, which NumPy cannot hold."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(tree: PyTree) -> PyTree:
    """A copy, which outlives the donation of the original."""
    return jax.tree.map(lambda leaf: leaf.copy() if is_key(leaf) else np.array(leaf), tree)


def to_devices(tree: PyTree, devices: Devices) -> PyTree:
    """A copy that may be donated. A CPU device would otherwise share the host's memory."""
    return devices.put(jax.tree.map(lambda leaf: leaf.copy(), tree))


def is_finite(state: State) -> bool:
    """The optimizer's state counts too: a second moment that overflowed makes every later update zero."""
    return all(is_key(leaf) or np.isfinite(leaf).all() for leaf in jax.tree.leaves((state.weights, state.optimizer)))
