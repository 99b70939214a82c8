"""Several processes as one run, through `jax.distributed`."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from moreau_compile.errors import MoreauError, RunError, SpecError


def join_hosts(coordinator: str, processes: int, process_id: int, listen: str | None = None) -> None:
    """Join the other processes of a run, before JAX is first used. Nothing is detected from the environment.

    Process 0 listens on `coordinator`. Each also listens for the others at the address of its machine's name,
    which must be a loopback address, the coordinator's, or `listen`.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise SpecError(f"the coordinator '{coordinator}' is not an address", "write HOST:PORT, as in 127.0.0.1:7700")
    if not 0 <= process_id < processes:
        raise SpecError(f"there is no process {process_id} of {processes}", f"count from 0 to {processes - 1}")
    allowed = [*_addresses(host.strip("[]")), *(_addresses(listen) if listen else ())]
    # JAX has no public way to choose where its collectives listen, so where they would is checked first.
    address, interface = _own_address()
    if not (ip_address(address).is_loopback or address in allowed):
        cause = f"JAX would also listen at {address}, which this machine's name resolves to and you did not give"
        raise SpecError(cause, f"allow it with --listen {address}, or make the name resolve to another address")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # That service would swallow the SIGTERM on which a run saves and ends.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator, processes, process_id, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )


def _addresses(host: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError, UnicodeError:
        raise SpecError(
            f"the host '{host}' has no address", "give an IP address, or add it to the hosts file"
        ) from None


def _own_address() -> tuple[str, str]:
    """The first address of this machine's name that is really its own, and the interface that has it."""
    interfaces = {
        own.address.partition("%")[0]: name for name, addresses in psutil.net_if_addrs().items() for own in addresses
    }
    for address in _addresses(socket.gethostname()):
        if address in interfaces or ip_address(address).is_loopback:
            return address, interfaces.get(address) or interfaces.get("127.0.0.1", "lo")
    raise SpecError("this machine's name resolves to none of its addresses", "correct it in the hosts file")


def is_first_process() -> bool:
    return jax.process_index() == 0


def largest_over_hosts(*values: float) -> list[float]:
    """Hosts must act in step, so what a clock or a signal decides on one of them is decided for all."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(axis=0).tolist()


def same_on_all_hosts(number: int) -> bool:
    return jax.process_count() == 1 or len(set(multihost_utils.process_allgather(np.uint32(number)).flat)) == 1


@contextmanager
def together() -> Iterator[None]:
    """If this block fails on one host it fails on all, so that none is left waiting. It must not communicate."""
    try:
        yield
    except MoreauError:
        largest_over_hosts(True)
        raise
    if any(largest_over_hosts(False)):
        raise RunError("another process of this run has failed; see its message")
