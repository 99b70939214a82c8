"""The forward pass. It leaves a tape: every value by its key, stacked over the steps of the loops around it."""

import zlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.arrays import cast_to_varying, get_varying_axes, keep, lead
from moreau_compile.compiler.call import Call, Tape
from moreau_compile.compiler.layout import KEY, ONCE, ROWS, Layout, Loop, Stage, Step, note
from moreau_compile.masks.axes import compute_validity, fill_padding, list_sources
from moreau_compile.ops.layer import Layer
from moreau_compile.ops.padding import with_stand_ins
from moreau_compile.structure import PyTree


def run(
    layout: Layout, stages: Sequence[Stage], weights: Mapping[str, PyTree], given: Mapping[str, Any], training: bool
) -> Tape:
    """The values that `stages` compute from those `given`."""
    tape: Tape = {}
    values = ChainMap(tape, given)  # type: ignore[arg-type]
    for stage in stages:
        if isinstance(stage, Loop):
            tape |= _run_loop(layout, stage, weights, values, training)
        else:
            tape |= _run_step(stage, weights.get(stage.weights_key or "", {}), values, training)
    return tape


def _own_key(values: Mapping[str, Any], name: str) -> jax.Array:
    return jax.random.fold_in(values[KEY], zlib.crc32(name.encode()))


def _run_step(step: Step, weights: PyTree, values: Mapping[str, Any], training: bool) -> Tape:
    # An oracle runs the pass again over an old tape, whose notes on this step no longer hold.
    call, tape, op = replace(Call.of(step, values.get, training), keys=None, preactivation=None), {}, step.op
    if op.structure.random and training:
        # A row's key depends on its position alone, so padding the batch changes no draw.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(_own_key(values, step.key), jnp.arange(len(call.rows)))
        call, tape[note(step.key, "keys")] = replace(call, keys=keys), keys
    if call.buffers is not None and training:
        updated = call.each(lambda example: op.next_buffers(example.arguments, example.context))
        tape[note(step.key, "next_buffers")] = jax.tree.map(lambda leaf: leaf[0], updated)
    if isinstance(op, Layer) and op.activation:
        before = tape[note(step.key, "preactivation")] = call.with_op(op.linear_part()).outputs(weights)
        return tape | {step.key: call.cleared(op.activation(before))}
    return tape | {step.key: call.outputs(weights)}


def _by_step(mask: jax.Array | None, sequences: jax.Array) -> jax.Array:
    return (sequences if mask is None else jax.vmap(with_stand_ins)(mask, sequences)).swapaxes(0, 1)


def _run_loop(
    layout: Layout, loop: Loop, weights: Mapping[str, PyTree], values: Mapping[str, Any], training: bool
) -> Tape:
    rows = values[loop.outer_rows]
    mask_arrays = {name: values[name] != 0 for name in list_sources([loop.mask, *loop.carry_masks])}
    mask = compute_validity((loop.mask,), mask_arrays)
    sequences = {element: _by_step(mask, values[source]) for element, source in loop.along.items()}
    numbers = jnp.arange(loop.length, dtype=jnp.int32)
    # A step's index counts the valid steps before it, so padding does not advance the time.
    indices = numbers[:, None] if mask is None else jnp.cumsum(mask.T, 0, jnp.int32) - mask.T
    sequences[loop.index] = jnp.broadcast_to(indices, (loop.length, len(rows)))
    sequences[loop.rows] = jnp.broadcast_to(rows, (loop.length, len(rows))) & (True if mask is None else mask.T)
    taken = sequences[loop.rows].astype(jnp.int32)
    sequences[loop.begun] = jax.lax.cumsum(taken, reverse=loop.reverse) > taken
    buffers = {key: value for key, value in layout.inside(loop, values).items() if key.endswith(note("", "buffers"))}

    def advance(carry: jax.Array, sliced: tuple[Tape, PyTree, jax.Array]) -> tuple[jax.Array, PyTree]:
        current, changed, number = sliced
        if values.get(KEY) is not None:
            current = current | {KEY: jax.random.fold_in(_own_key(values, loop.key), number)}
        given = ChainMap({loop.carry: carry}, current, values)  # type: ignore[arg-type]
        tape = run(layout, loop.body, loop.at_step(weights, changed), given, training)
        result = tape[loop.result]
        if mask is not None:
            result = jnp.where(lead(current[loop.rows], result), result, carry)
        return result, (tape | {loop.carry: carry}, result)

    sliced = (sequences | buffers, loop.changing(weights), numbers)
    start = fill_padding(values[loop.start], loop.carry_masks, mask_arrays)
    # Inside `jax.shard_map` the carry must have one type, and a constant start is the same on every shard.
    start = cast_to_varying(start, get_varying_axes((dict(weights), sequences)))
    last, stacked = jax.lax.scan(advance, start, sliced, reverse=loop.reverse)
    tape, results = stacked
    return sequences | tape | {loop.key: keep(mask, results.swapaxes(0, 1)) if loop.emits_all else last}


def row_share(layout: Layout, step: Step, tape: Mapping[str, Any]) -> jax.Array:
    """How much each real row of a step counts: 1/m under `reduction: mean`, and otherwise 1."""
    count = tape[ONCE if step.once else ROWS].sum(dtype=layout.dtype)
    return 1 / jnp.maximum(count, 1) if layout.mean else jnp.ones_like(count)


def total_loss(layout: Layout, tape: Mapping[str, Any]) -> jax.Array:
    parts = [row_share(layout, term, tape) * keep(tape[term.rows], tape[term.key]).sum() for term in layout.terms]
    return sum(parts[1:], parts[0])


def forward(layout: Layout, weights: Mapping[str, PyTree], feed: Tape, training: bool) -> tuple[jax.Array, Tape]:
    """The objective, and the tape with the feed in it."""
    tape = feed | run(layout, layout.stages, weights, feed, training)
    return total_loss(layout, tape), tape
