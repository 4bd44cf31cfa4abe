"""What differs between a kernel's launch on a TPU and on a GPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as pltriton

from agentrl_jax.parallel.hardware import Chip

_TPU_WORKING_MEMORY = 24 * 2**20


def launch(kernel: Callable, chip: Chip, *, held_bytes: int = 0, **options: Any) -> Callable:
    """`pallas_call` over a grid of independent cells. Each keeps `held_bytes` of its inputs."""
    parameters: Any = pltriton.CompilerParams(num_warps=4, num_stages=2)
    if chip.kernels == "tpu":
        parameters = pltpu.CompilerParams(
            dimension_semantics=["parallel"] * len(options["grid"]),
            vmem_limit_bytes=_TPU_WORKING_MEMORY + 2 * held_bytes,  # Inputs are double-buffered.
        )
    return pl.pallas_call(kernel, compiler_params=parameters, interpret=chip.interpret, **options)


def scalars(chip: Chip) -> pl.BlockSpec:
    """For a small array of integers that steer loops."""
    return pl.BlockSpec(memory_space=pltpu.SMEM) if chip.kernels == "tpu" else pl.BlockSpec()


def pad_to(x: jax.Array, axis: int, size: int, value: int = 0) -> jax.Array:
    padding = [(0, size - n if i == axis % x.ndim else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding, constant_values=value)
