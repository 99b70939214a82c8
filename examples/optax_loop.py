"""Train a spec's model with your own optax loop: `jax.grad` of `program.loss` gives the rules' directions."""

from pathlib import Path

import jax
import numpy as np
import optax

import moreau_compile as mc
from moreau_compile.data import load_dataset

graph = mc.load(Path(__file__).parent.parent / "specs/digits.yaml")
data = load_dataset(graph.sections["data"], graph)
program = mc.compile(graph)
optimizer = optax.sgd(optax.cosine_decay_schedule(0.1, 200), momentum=0.9)


@jax.jit
def step(weights: optax.Params, state: optax.OptState, batch: dict) -> tuple[optax.Params, optax.OptState]:
    directions = jax.grad(program.loss)(weights, batch)
    updates, state = optimizer.update(directions, state, weights)
    return program.apply_updates(weights, updates), state


weights = program.init(jax.random.key(0))
state = optimizer.init(weights)
generator = np.random.default_rng(0)
for _ in range(200):
    rows = generator.choice(len(data.train), 128, replace=False)
    weights, state = step(weights, state, data.train.take(rows))

test = data.test.arrays()
accuracy = np.mean(program.forward(weights, test).argmax(-1) == test["label"])
print(f"test accuracy {accuracy:.1%}")
