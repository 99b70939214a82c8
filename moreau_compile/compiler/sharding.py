"""Calls of a program on a user's device mesh: under explicit axes, and inside `jax.shard_map` or `jax.pmap`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.sharding import PartitionSpec

from moreau_compile.arrays import cast_to_varying, get_varying_axes
from moreau_compile.compiler.lowering import Arguments, Lowering
from moreau_compile.errors import SpecError
from moreau_compile.graph.method import Backprop
from moreau_compile.structure import PyTree

JIT_HINT = "call the program outside jax.shard_map and jax.pmap, on jax.device_put(batch, NamedSharding(mesh, P(axis)))"
SHARDING_HINT = (
    f"{JIT_HINT}; or call program.value_and_directions inside jax.shard_map, with check_vma=True and only the batch "
    "sharded. For independent models, use jax.vmap"
)


def use_auto_axes(function: Callable[..., PyTree], is_per_row: bool = False) -> Callable[..., PyTree]:
    """Return `function` with explicit mesh axes left to XLA, since they refuse a contraction over the batch axis.

    Args:
        function: Takes `Arguments` first. It is called under `jax.jit`.
        is_per_row: Shard the result's first axis like the batch's. Otherwise the result is replicated.
    """

    @wraps(function)
    def call(arguments: Arguments, *others: Any, **static: Any) -> PyTree:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(arguments, *others, **static)
        specs = [jax.typeof(leaf).sharding.spec for leaf in jax.tree.leaves(arguments.batch) if is_per_row]
        row_axes = next((spec[0] for spec in specs if len(spec) and spec[0]), None)
        out_sharding = PartitionSpec(row_axes) if row_axes else PartitionSpec()
        # The inner `jit` records the mesh, so that the reverse pass is also traced with automatic axes.
        inner = jax.jit(function, static_argnames=tuple(static))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda *dynamic: inner(*dynamic, **static), axes=mesh.explicit_axes, out_sharding=out_sharding
            )(arguments, *others)

    return call


def prepare_shard(lowering: Lowering, arguments: Arguments, *, training: bool, uses_rules: bool) -> Arguments:
    """Return the arguments of a call that computes on one shard, as any function inside `jax.shard_map` does.

    Args:
        lowering: The program.
        arguments: The call's arguments. Outside `jax.shard_map` they are returned unchanged.
        training: Whether the call runs in training mode.
        uses_rules: Whether the call, or its derivative, computes directions.

    Raises:
        SpecError: If the average of the shards' results would not be the result for the whole batch.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arguments
    if training:
        _validate_independent_rows(lowering)
    if uses_rules and (solve := _find_nonlinear_solve(lowering)):
        raise SpecError(f"{solve} needs the whole batch, but is called on one shard of a mesh axis", SHARDING_HINT)
    return cast_to_varying(arguments, get_varying_axes(arguments))


def _gather_batch(arguments: Arguments) -> Arguments | None:
    """Return `arguments` with the whole batch on each device; None unless `jax.shard_map` shards the batch alone."""

    def gather(leaf: jax.Array) -> jax.Array:
        axes = tuple(axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis in get_varying_axes(leaf))
        return jax.lax.all_gather(leaf, axes, tiled=True, to="invarying") if axes else leaf

    if not get_varying_axes(arguments.batch) or get_varying_axes(arguments._replace(batch={}, mask=None)):
        return None
    return jax.tree.map(gather, arguments)


def require_whole_batch(lowering: Lowering, arguments: Arguments) -> Arguments:
    """Return `arguments` with the whole batch on each device, or raise `SpecError` if it cannot be gathered."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arguments
    _validate_independent_rows(lowering)
    if (gathered := _gather_batch(arguments)) is None:
        cause = "program.solve needs the whole batch, but is called on one shard of a mesh axis"
        raise SpecError(cause, SHARDING_HINT)
    return gathered


def apply_to_whole_batch(lowering: Lowering, arguments: Arguments) -> PyTree:
    """Return the result of `lowering.apply`, for all shards together where `jax.shard_map` shards the batch alone.

    Args:
        lowering: The program.
        arguments: The call's arguments.
    """
    gathered = _gather_batch(arguments)
    if gathered is None:
        return lowering.apply(prepare_shard(lowering, arguments, training=True, uses_rules=True))
    _validate_independent_rows(lowering)
    depends_on_rows = arguments.mask is not None or any(step.op.structure.random for step in lowering.layout.steps)
    if depends_on_rows or not lowering.layout.mean or _find_nonlinear_solve(lowering):
        return lowering.apply(gathered)
    axes = get_varying_axes(arguments)
    return jax.lax.pmean(lowering.apply(cast_to_varying(arguments, axes)), tuple(sorted(axes)))


def _validate_independent_rows(lowering: Lowering) -> None:
    """Gathering the batch would not help: JAX cannot `psum` over a `vmap` axis inside `jax.shard_map`."""
    for step in lowering.layout.steps:
        if step.op.structure.couples_examples:
            cause = f"node '{step.label}' couples the examples of a batch, so it cannot train on a manual mesh axis"
            raise SpecError(cause, JIT_HINT)


def _find_nonlinear_solve(lowering: Lowering) -> str | None:
    """Return a description of the first oracle or rule whose direction is not a gradient."""
    if not isinstance(lowering.method.oracle, Backprop):
        return f"the oracle {lowering.method.oracle.label}"
    sites = (site for site, strategy in lowering.plan(1).choices if not strategy.is_gradient)
    return next((f"the rule {site.rule.label} of '{site.name}'" for site in sites), None)
