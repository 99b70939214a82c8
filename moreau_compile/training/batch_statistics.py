"""How the number of rows in a batch affects `batch_norm`."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from moreau_compile.compiler.layout import Layout, Step
from moreau_compile.errors import SpecError
from moreau_compile.ops.normalization import BatchNorm
from moreau_compile.structure import PyTree
from moreau_compile.training.batches import Batches


def _list_training_norms(layout: Layout) -> list[Step]:
    return [step for step in layout.steps if isinstance(step.op, BatchNorm) and step.op.structure.couples_examples]


def validate_single_row_batches(layout: Layout) -> None:
    """Raise `SpecError` if a `batch_norm` in `layout` would get one value per channel from a batch of one row."""
    for step in _list_training_norms(layout):
        if math.prod(step.context.shape[:-1]) == 1:
            cause = f"a batch of 1 row gives node '{step.label}' one value per channel, which it normalizes to 0"
            raise SpecError(cause, "use a batch_size of at least 2, or layer_norm", "train", "batch_size")


def weight_running_statistics(
    layout: Layout, batches: Batches, row_mask: jax.Array | None, previous: PyTree, updated: PyTree
) -> PyTree:
    """Return `updated`, with each change of a running statistic scaled by the batch's fraction of a full batch.

    Args:
        layout: The graph that the buffers belong to.
        batches: Gives the size of a full batch, which excludes the padding for devices.
        row_mask: Which rows of this batch are valid, or None if all are.
        previous: The buffers before the step.
        updated: The buffers after it.
    """
    if row_mask is None or batches.rows % batches.size == 0:
        return updated

    def interpolate(row_count: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
        fraction = row_count.astype(old.dtype) / batches.size
        return jnp.where(row_count == batches.size, new, old + fraction * (new - old))

    keys = [step.key for step in _list_training_norms(layout)]
    return updated | {
        key: jax.tree.map(partial(interpolate, row_mask.sum()), previous[key], updated[key]) for key in keys
    }
