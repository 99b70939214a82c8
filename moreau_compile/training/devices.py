"""Data parallelism. Every device holds all the weights and a share of each batch; XLA adds the communication."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from moreau_compile.data.split import MAX_MEMORY_FRACTION, Split
from moreau_compile.errors import SpecError
from moreau_compile.structure import PyTree

BATCH_AXIS = "batch"


class Devices:
    def __init__(self, count: int) -> None:
        self.count, hosts = count, jax.process_count()
        if count % hosts:
            raise SpecError(f"{hosts} processes cannot share {count} devices", f"use a multiple of {hosts}", "devices")
        chosen = [device for host in range(hosts) for device in jax.local_devices(host)[: count // hosts]]
        if len(chosen) < count:
            remedy = "ask for fewer; or, for CPU devices, set JAX_NUM_CPU_DEVICES before JAX starts"
            raise SpecError(f"{count} devices are asked for but JAX has {jax.device_count()}", remedy, "devices")
        # Explicit axes would refuse the Gram products, which contract over the sharded axis.
        self.mesh = Mesh(np.array(chosen), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self._is_x64 = jax.config.values["jax_enable_x64"]

    def share(self, size: int) -> int:
        """The least number of rows, from `size` up, that the devices share evenly."""
        return math.ceil(size / self.count) * self.count

    def can_hold(self, split: Split) -> bool:
        """Whether each device has room for a copy. An accelerator often has less memory than its host."""
        limits = ((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in self.mesh.local_devices)
        return split.fits_in_memory and split.nbytes <= MAX_MEMORY_FRACTION * min(limits)

    def put(self, tree: PyTree) -> PyTree:
        """A copy on every device, of values that every host has."""

        def from_each_host(leaf: Any) -> jax.Array:
            return jax.make_array_from_process_local_data(self.everywhere, np.asarray(leaf), np.shape(leaf))

        # Prefetch threads call this, and do not inherit a `with jax.enable_x64(...)` block from the caller's thread.
        with jax.enable_x64(self._is_x64):
            if jax.process_count() == 1:
                return jax.device_put(tree, self.everywhere)
            return jax.tree.map(from_each_host, tree)

    def split(self, tree: PyTree) -> PyTree:
        """Under `jit`: give each device its share of the rows."""
        if self.count == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS)))

    def whole(self, tree: PyTree) -> PyTree:
        """Under `jit`: keep all of these values on every device."""
        return tree if self.count == 1 else jax.lax.with_sharding_constraint(tree, self.everywhere)
