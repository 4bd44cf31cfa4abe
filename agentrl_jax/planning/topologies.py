"""Hardware that is not here: its names, its sizes, and devices that can only be compiled for."""

import importlib.metadata
import importlib.util
import logging
import math
import os
import re
from typing import Any, NamedTuple

import jax

from agentrl_jax.base.errors import UsageError
from agentrl_jax.parallel.hardware import Chip

_log = logging.getLogger(__name__)
GIB = 2**30
# What a program may use of a chip. For TPUs, these are the compiler's limits.
_TPU_GIB = {"v5e": 15.75, "v6e": 31.25, "v5p": 95.74}
_GPU_GIB = {"a100": 79.0, "h100": 79.0, "h200": 139.0}
_DEFAULT_GPU_FRACTION = 0.75  # JAX's.
# The usual shape of a slice, by its chips.
_FLAT_SLICES = {
    1: "1x1",
    4: "2x2",
    8: "2x4",
    16: "4x4",
    32: "4x8",
    64: "8x8",
    128: "8x16",
    256: "16x16",
}
_V5P_SLICES = {
    **{4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4"},
    **{128: "4x4x8", 256: "4x8x8", 512: "8x8x8", 1024: "8x8x16"},
}
_GPU_COMPILER = {"jax-cuda13-plugin", "nvidia-cuda-nvcc"}
# An H100 SXM, as a GpuTargetConfigProto. Without the versions, XLA builds fewer CUDA graphs.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
}
"""


class Topology(NamedTuple):
    """`name` is written as "v6e:4x4" or "h100:8"."""

    name: str
    chip: Chip
    chips: int


def parse_topology(name: str, memory_fraction: float | None) -> Topology:
    """Reads a TPU slice such as "v5e:4x4" or "v5litepod-16", or GPUs such as "h100:8".

    Args:
      name: the kind of chip, a colon, and the size. Or Google Cloud's name for a slice.
      memory_fraction: the share of a GPU's memory that JAX may take. None is JAX's default.
    """
    shaped = _with_shape(name)
    kind, _, size = shaped.partition(":")
    dimensions = 3 if kind == "v5p" else 2
    if kind in _TPU_GIB and re.fullmatch("x".join([r"[1-9]\d?"] * dimensions), size):
        count = math.prod(map(int, size.split("x")))
        chip = Chip(platform="tpu", memory=int(_TPU_GIB[kind] * GIB), kernels="tpu")
        return Topology(shaped, chip, count)
    if kind in _GPU_GIB and re.fullmatch(r"[1-9]\d{0,3}", size):
        memory = _GPU_GIB[kind] * GIB * (memory_fraction or _DEFAULT_GPU_FRACTION)
        chip = Chip(platform="gpu", memory=int(memory), kernels="gpu")
        return Topology(shaped, chip, int(size))
    raise UsageError(
        f"`topology={name}`: write a TPU slice such as v6e-16, v5e:4x4 or v5p:2x2x2, "
        f"or a number of GPUs such as h100:8 ({', '.join(_GPU_GIB)})."
    )


def compile_only_devices(topology: Topology) -> list[Any] | None:
    """None without the extra `tpu` or `gpu-compiler`, and for any GPU but an H100 or its like."""
    if topology.chip.platform == "tpu":
        return _compile_only_tpus(topology.name)
    installed = {
        str(package.name).replace("_", "-") for package in importlib.metadata.distributions()
    }
    if not topology.name.startswith(("h100", "h200")) or not installed >= _GPU_COMPILER:
        return None
    jax.config.update("jax_enable_compilation_cache", False)
    from jax.experimental import topologies

    size = f"1x1x{topology.chips}"  # Partitions, hosts and devices.
    return topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=size).devices


def _with_shape(name: str) -> str:
    """Google Cloud's names count a slice's chips, or for v5p its cores, of which a chip has two."""
    kind, _, count = name.replace("v5litepod", "v5e").partition("-")
    if kind not in _TPU_GIB or not count.isdecimal():
        return name
    shapes: dict[Any, str] = _V5P_SLICES if kind == "v5p" else _FLAT_SLICES
    chips = int(count) / 2 if kind == "v5p" else int(count)
    return f"{kind}:{shapes[chips]}" if chips in shapes else name


def _compile_only_tpus(name: str) -> list[Any] | None:
    """Devices that libtpu can compile for. These settings keep it from asking a metadata server."""
    if not importlib.util.find_spec("libtpu"):
        _log.warning("This is only an estimate. For the compiler: pip install 'agentrl_jax[tpu]'.")
        return None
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
