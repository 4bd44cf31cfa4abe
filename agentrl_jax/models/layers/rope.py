"""Rotary position embeddings, and the ways in which they are stretched to longer contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.base.errors import UsageError

_ORIGINAL = "original_max_position_embeddings"


class _Settings(NamedTuple):
    needed: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_SETTINGS_BY_KIND = {
    "default": _Settings(),
    "linear": _Settings(needed=("factor",)),
    "llama3": _Settings(needed=("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)),
    "yarn": _Settings(
        needed=("factor", _ORIGINAL),
        optional=("attention_factor", "beta_fast", "beta_slow", "truncate"),
    ),
}


@dataclasses.dataclass(frozen=True)
class Rope:
    """How positions become angles.

    Attributes:
      theta: the base of the frequencies.
      kind: how they are stretched: "default" (not at all), "linear", "llama3" or "yarn".
      settings: those of its kind, as sorted pairs under Hugging Face's names.
    """

    theta: float = 10000.0
    kind: str = "default"
    settings: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def from_hf(cls, given: Mapping[str, Any] | None, theta: float, context: int) -> "Rope":
        """Reads `rope_parameters` or `rope_scaling`. `theta` and `context` fill its gaps."""
        settings = {name: value for name, value in (given or {}).items() if value is not None}
        theta = settings.pop("rope_theta", theta)
        kind_by_older_name = settings.pop("type", "default")
        kind = settings.pop("rope_type", kind_by_older_name)
        if kind not in _SETTINGS_BY_KIND:
            known = ", ".join(_SETTINGS_BY_KIND)
            raise UsageError(f"rope_type {kind!r} is not supported; these are: {known}.")
        needed, optional = _SETTINGS_BY_KIND[kind]
        if _ORIGINAL in needed:
            settings.setdefault(_ORIGINAL, context)
        if settings.get("partial_rotary_factor") == 1:
            del settings["partial_rotary_factor"]
        for name in sorted(settings):
            if name not in needed and name not in optional:
                raise UsageError(f"The rope setting {name} is not supported with {kind!r}.")
        for name in needed:
            if name not in settings:
                raise UsageError(f"rope_type {kind!r} needs {name}.")
        return cls(theta=float(theta), kind=kind, settings=tuple(sorted(settings.items())))

    def scaling(self) -> dict[str, Any]:
        """As transformers 4 has it in `rope_scaling`."""
        return {"rope_type": self.kind, **dict(self.settings)}

    def parameters(self) -> dict[str, Any]:
        """As transformers 5 has it in `rope_parameters`."""
        return self.scaling() | {"rope_theta": self.theta}

    def reach(self) -> int:
        """The context that YaRN stretches to, or 0. Model cards add it and leave the old limit."""
        if self.kind != "yarn":
            return 0
        settings = dict(self.settings)
        return int(settings["factor"] * settings[_ORIGINAL])

    def angles(self, positions: jax.Array, size: int) -> jax.Array:
        """From [L] positions to [2, L, 1, size/2] cosines and sines, for `rotate`."""
        frequencies, amplitude = self.frequencies(size)
        radians = positions[:, None, None] * frequencies
        angles = amplitude * jnp.stack([jnp.cos(radians), jnp.sin(radians)])
        # Without the barrier, XLA computes these again for every head of every layer.
        return jax.lax.optimization_barrier(angles)

    def frequencies(self, size: int) -> tuple[np.ndarray, float]:
        """[size/2] radians per position, and the factor on the cosines and sines.

        Each frequency f becomes w·f/factor + (1 − w)·f. For "linear", w = 1. For "llama3" and
        "yarn" (Peng et al., 2023), w goes from 0 for fast frequencies to 1 for slow ones.
        """
        settings = dict(self.settings)
        factor = settings.get("factor", 1)
        plain = 1 / np.float32(self.theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)
        amplitude = 1.0
        if self.kind == "llama3":
            ramp = _llama3_ramp(settings, plain)
        elif self.kind == "yarn":
            ramp = _yarn_ramp(settings, self.theta, size)
            amplitude = settings.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        else:
            ramp = np.ones(size // 2)
        share = np.clip(ramp, 0, 1)
        stretched = plain * (1 - share + share / factor)
        return stretched.astype(np.float32), amplitude


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns [L, heads, E] vectors by `Rope.angles`, pairing each head's two halves."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = angles
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _llama3_ramp(settings: Mapping[str, Any], frequencies: np.ndarray) -> np.ndarray:
    """It is linear in how often a frequency turns within the original context."""
    turns = settings[_ORIGINAL] * frequencies / math.tau
    low = settings["low_freq_factor"]
    high = settings["high_freq_factor"]
    return (high - turns) / (high - low)


def _yarn_ramp(settings: Mapping[str, Any], theta: float, size: int) -> np.ndarray:
    """It is linear in a frequency's index."""

    def index_with(turns: float) -> float:
        return size * math.log(settings[_ORIGINAL] / (turns * math.tau)) / (2 * math.log(theta))

    first = index_with(turns=settings.get("beta_fast", 32))
    last = index_with(turns=settings.get("beta_slow", 1))
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    width = 0.001 if last == first else last - first
    return (np.arange(size // 2) - first) / width
