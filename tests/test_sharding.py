"""A batch sharded over two CPU devices gives the answer of one device, or an error that says how to shard.

The device count is fixed when JAX starts, so this file runs `compute_outcomes` in one subprocess.
"""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from reference import compiled, normal, random_weights, ravel

import moreau_compile as mc

SPEC = """
    inputs: {x: {shape: [3, 3, 1]}, y: {shape: [2]}}
    nodes: $nodes
    objective: {op: squared_error, target: y, rule: $rule}
"""
CONV = {"op": "conv", "from": "x", "features": 2, "kernel_size": [2, 2]}
HEAD = ["flatten", {"op": "dense", "features": 2}]
RECURRENT = [CONV, CONV | {"from": "conv", "name": "again"}, {"op": "reshape", "shape": [3, 6]}]


def compute_outcomes():
    """Return, for each call, its relative error against one device or its error message."""
    mesh, batch = jax.make_mesh((2,), ("data",)), normal(0, x=(8, 3, 3, 1), y=(8, 2))
    sharded = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
    plain = compiled(SPEC, nodes=[*RECURRENT, {"op": "gru", "features": 2}], rule="gbp")
    solving = compiled(SPEC, nodes=[CONV | {"rules": {"weights": "ibp"}}, *HEAD], rule="mbp")
    coupled = compiled(SPEC, nodes=[CONV, "batch_norm", *HEAD], rule="gbp")

    def map_shards(function, **options):
        in_specs = (PartitionSpec(), PartitionSpec("data"))
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=PartitionSpec(), **options)

    def differentiate_mean(function):
        return map_shards(jax.value_and_grad(lambda *arguments: jax.lax.pmean(function(*arguments), "data")))

    calls = {
        "gbp-loss-shard_map": (plain, differentiate_mean(plain.loss)),
        "gbp-directions-shard_map": (plain, map_shards(plain.value_and_directions)),
        "gbp-objective-explicit": (plain, jax.value_and_grad(plain.objective)),
        "ibp-directions-shard_map": (solving, map_shards(solving.value_and_directions)),
        "ibp-loss-explicit": (solving, jax.value_and_grad(solving.loss)),
        "ibp-loss-shard_map": (solving, differentiate_mean(solving.loss)),
        "ibp-unchecked-shard_map": (solving, map_shards(solving.value_and_directions, check_vma=False)),
        "batch_norm-shard_map": (coupled, map_shards(coupled.value_and_directions)),
    }
    outcomes = {}
    for name, (program, call) in calls.items():
        weights = random_weights(program)
        try:
            actual = ravel(jax.jit(call)(weights, sharded))
        except mc.SpecError as error:
            outcomes[name] = str(error)
        else:
            expected = ravel(program.value_and_directions(weights, batch))
            outcomes[name] = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return outcomes


@pytest.fixture(scope="module")
def outcomes():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_X64": "1", "JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment, timeout=300))


@pytest.mark.parametrize(
    "name",
    [
        "gbp-loss-shard_map",
        "gbp-directions-shard_map",
        "gbp-objective-explicit",
        "ibp-directions-shard_map",
        "ibp-loss-explicit",
    ],
)
def test_a_sharded_batch_gives_the_directions_of_one_device(outcomes, name):
    assert outcomes[name] < 1e-10


@pytest.mark.parametrize("name", ["ibp-loss-shard_map", "ibp-unchecked-shard_map", "batch_norm-shard_map"])
def test_a_call_that_would_solve_per_shard_says_how_to_shard(outcomes, name):
    assert "jax.device_put(batch, NamedSharding" in outcomes[name]


if __name__ == "__main__":
    print(json.dumps(compute_outcomes()))
