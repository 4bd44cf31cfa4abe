"""Hardware that is not here: compile-only TPU devices, and the sizes of GPUs."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax

from agentrl_jax.base.errors import UsageError
from agentrl_jax.parallel.hardware import Chip

GIB = 2**30
# What a program may use of a chip. For TPUs, these are the compiler's limits.
_TPU_GIB = {"v5e": 15.75, "v6e": 31.25, "v5p": 95.74}
_GPU_GIB = {"a100": 79.0, "h100": 79.0, "h200": 139.0}
_DEFAULT_GPU_FRACTION = 0.75  # JAX's.


class Topology(NamedTuple):
    chip: Chip
    chips: int


def parse_topology(name: str, memory_fraction: float | None) -> Topology:
    """Reads a TPU slice such as "v5e:4x4", or a number of GPUs such as "h100:8".

    Args:
      name: the kind of chip, a colon, and the size.
      memory_fraction: the share of a GPU's memory that JAX may take. None is JAX's default.
    """
    kind, _, size = name.partition(":")
    dimensions = 3 if kind == "v5p" else 2
    if kind in _TPU_GIB and re.fullmatch("x".join([r"[1-9]\d?"] * dimensions), size):
        count = math.prod(map(int, size.split("x")))
        chip = Chip(platform="tpu", memory=int(_TPU_GIB[kind] * GIB), kernels="tpu")
        return Topology(chip=chip, chips=count)
    if kind in _GPU_GIB and re.fullmatch(r"[1-9]\d{0,3}", size):
        memory = _GPU_GIB[kind] * GIB * (memory_fraction or _DEFAULT_GPU_FRACTION)
        chip = Chip(platform="gpu", memory=int(memory), kernels="gpu")
        return Topology(chip=chip, chips=int(size))
    raise UsageError(
        f"`topology={name}`: write a TPU slice such as v5e:4x4, v6e:4x4 or v5p:2x2x2, "
        f"or a number of GPUs such as h100:8 ({', '.join(_GPU_GIB)})."
    )


def compile_only_tpus(name: str) -> list[Any]:
    """Devices that libtpu can compile for. These settings keep it from asking a metadata server."""
    if not importlib.util.find_spec("libtpu"):
        raise UsageError("Planning for a TPU needs its compiler: pip install 'agentrl_jax[tpu]'.")
    os.environ |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # It takes no chip, so plans can run side by side.
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v5litepod-16",  # It wants one, but the topology decides.
    }
    jax.config.update("jax_enable_compilation_cache", False)  # They could not read it back.
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"`topology={name}`: the TPU compiler said: {reason}") from error
