"""Times contenders side by side: warm, interleaved, and with every result waited for."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

SHORTEST_SAMPLE = 0.02
"""Seconds. A quicker call is repeated, so that the clock and the scheduler do not decide the result."""


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    peak_bytes: int = 0
    """The arguments, results and temporaries that XLA lays out for one call."""
    compile_seconds: float = 0.0


@dataclass(frozen=True)
class Ratio:
    median: float
    low: float
    high: float
    """The quartiles of the ratios in single rounds."""
    ours: float
    theirs: float

    @classmethod
    def of(cls, ours: Any, theirs: Any) -> Ratio:
        low, median, high = np.percentile(np.divide(ours, theirs), [25, 50, 75])
        return cls(median, low, high, float(np.median(ours)), float(np.median(theirs)))


def compiled(function: Callable[..., Any], *arguments: Any, carries: bool = False) -> Contender:
    """A jitted call. If it `carries`, its result is its next first argument, whose buffers are donated."""
    began = time.perf_counter()
    executable = jax.jit(function, donate_argnums=(0,) if carries else ()).lower(*arguments).compile()
    seconds, memory = time.perf_counter() - began, executable.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    current = list(arguments)

    def run() -> Any:
        result = executable(*current)
        if carries:
            current[0] = result
        return result

    return Contender(run, held + memory.temp_size_in_bytes, seconds)


def training_step(loss: Callable[[Any, Any], jax.Array], weights: Any, batch: Any) -> Contender:
    """A step of Nesterov SGD on `jax.grad(loss)`. The rate is tiny, so every round meets the same problem."""
    optimizer = optax.sgd(1e-7, momentum=0.9, nesterov=True)

    def step(state: Any, batch: Any) -> Any:
        weights, memory, _ = state
        value, directions = jax.value_and_grad(loss)(weights, batch)
        updates, memory = optimizer.update(directions, memory)
        return optax.apply_updates(weights, updates), memory, value

    weights = jax.tree.map(jax.numpy.copy, weights)
    value = jax.numpy.zeros((), jax.tree.leaves(weights)[0].dtype)
    return compiled(step, (weights, optimizer.init(weights), value), batch, carries=True)


def _seconds(contender: Contender, repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(contender.run())
    return (time.perf_counter() - began) / repeats


def race(ours: Contender, theirs: Contender, rounds: int) -> Ratio:
    pair = (ours, theirs)
    repeats = [math.ceil(SHORTEST_SAMPLE / min(_seconds(one, 1), _seconds(one, 1))) for one in pair]
    samples: tuple[list[float], list[float]] = ([], [])
    for number in range(rounds):
        # Taking turns to go first cancels whatever one leaves in the caches for the other.
        for side in (number % 2, 1 - number % 2):
            samples[side].append(_seconds(pair[side], repeats[side]))
    return Ratio.of(*samples)
