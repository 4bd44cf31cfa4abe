"""The processes of one run, joined by `jax.distributed`."""

import pickle
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

Value = TypeVar("Value")
_SMALLEST_MESSAGE = 1024


def join(coordinator: str, hosts: int | None, host_id: int | None, timeout: int) -> None:
    """Call it before any device is used. Only `auto` asks the cluster who is who.

    If a host is silent for `timeout` seconds, JAX ends the others.
    """
    if coordinator == "auto":
        jax.distributed.initialize(heartbeat_timeout_seconds=timeout)
    else:
        is_local = coordinator.startswith(("127.", "localhost:", "[::1]:"))
        jax.distributed.initialize(
            coordinator,
            hosts,
            host_id,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=timeout,
            coordinator_bind_address=coordinator if is_local else None,
        )
    exchange(None)  # Connects the hosts while they are still in step.


def is_first() -> bool:
    """Whether this is the host that writes a run's plain files."""
    return jax.process_index() == 0


def own_share(count: int) -> range:
    """This host's share of `count` items."""
    return range(jax.process_index(), count, jax.process_count())


def exchange(value: Value) -> list[Value]:
    """Every host's `value`, in their order. It waits until all have called it."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(message)))
    longest = int(lengths.max())
    size = max(1 << (longest - 1).bit_length(), _SMALLEST_MESSAGE)  # Each size is compiled.
    messages = multihost_utils.process_allgather(np.pad(message, (0, size - len(message))))
    return [pickle.loads(row.tobytes()) for row in messages]


def fetch(x: jax.Array) -> np.ndarray:
    """The whole of an array, also if other hosts hold parts of it."""
    if x.is_fully_addressable:
        return np.asarray(x)
    return np.asarray(multihost_utils.process_allgather(x, tiled=True))
