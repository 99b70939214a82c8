"""Applies an optimizer's updates to the weights of a graph."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from moreau_compile.compiler.layout import Layout, Step
from moreau_compile.compiler.oracles import weight_bounds
from moreau_compile.structure import PyTree


def select_trained(layout: Layout, weights: PyTree) -> dict[str, PyTree]:
    """Return the entries of the nested tree `weights` by owner, without those of frozen nodes."""
    return {key: node_weights for key, node_weights in layout.by_owner(weights).items() if layout.trains(key)}


def apply_updates(layout: Layout, weights: PyTree, updates: Mapping[str, PyTree]) -> PyTree:
    """Return `weights` plus `updates`, which are by owner, scaled by each node's `rate` and clipped to its bounds."""
    old = layout.by_owner(weights)
    trained = {
        key: jax.tree.map(
            lambda leaf, update, rate=layout.owners[key].rate: leaf + rate * update, old[key], updates[key]
        )
        for key in updates
        if layout.trains(key)
    }
    bounded = {key: new for key, new in trained.items() if layout.owners[key].bounds}
    if bounds := weight_bounds(layout, bounded):
        trained |= jax.tree.map(jnp.clip, bounded, *bounds)
    return layout.nested(old | trained)


def count_stacked_axes(step: Step, path: jax.tree_util.KeyPath) -> int:
    """Return how many leading axes of the weight at `path` in `step`'s weights index the steps of a loop."""
    name = jax.tree_util.keystr(path[:1], simple=True)
    return sum((axes[name] if isinstance(axes, Mapping) else axes) == 0 for axes in step.weight_axes)
