"""A whole run's `train_seconds`, against the same steps in one hand-written `lax.scan`."""

import tempfile
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

import moreau_compile as mc
from benchmarks import models
from benchmarks.timing import Ratio

BATCHES_IN_AN_EPOCH = 50


def run_against_scan(sizes: Sequence[int], batch_size: int, steps: int, rounds: int) -> Ratio:
    model = models.mlp(sizes, batch_size * BATCHES_IN_AN_EPOCH)
    optimizer, random = optax.sgd(1e-3, momentum=0.9), np.random.default_rng(0)
    epochs = [random.permutation(len(model.batch["y"])) for _ in range(steps // BATCHES_IN_AN_EPOCH)]
    order = jax.device_put(np.reshape(epochs, (steps, batch_size)))

    @jax.jit
    def by_hand(weights: Any, data: Any, order: jax.Array) -> Any:
        def step(state: Any, rows: jax.Array) -> Any:
            loss, gradients = jax.value_and_grad(model.by_hand)(state[0], jax.tree.map(lambda array: array[rows], data))
            updates, memory = optimizer.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), memory), loss

        return jax.lax.scan(step, (weights, optimizer.init(weights)), order)

    settings = {
        "optimizer": {"name": "sgd", "learning_rate": 1e-3, "momentum": 0.9},
        "train": {"steps": steps, "batch_size": batch_size},
    }
    arguments = mc.compile(model.graph).init(jax.random.key(0)), model.batch, order
    jax.block_until_ready(by_hand(*arguments))
    ours, theirs = [], []
    for _ in range(min(rounds, 5)):
        with tempfile.TemporaryDirectory() as folder:
            ours.append(
                mc.run(model.graph, settings, out=folder, data=jax.device_get(model.batch)).summary["train_seconds"]
            )
        began = time.perf_counter()
        jax.block_until_ready(by_hand(*arguments))
        theirs.append(time.perf_counter() - began)
    return Ratio.of(np.divide(ours, steps), np.divide(theirs, steps))
