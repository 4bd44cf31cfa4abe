"""Rotary position embeddings, and the ways in which they are stretched to longer contexts."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.base.errors import UsageError

_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"


class _Settings(NamedTuple):
    needed: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_SETTINGS_BY_KIND = {
    "default": _Settings(),
    "linear": _Settings(needed=("factor",)),
    "proportional": _Settings(optional=("factor", _SHARE)),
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
      kind: how they are stretched: "default" (not at all), "linear", "llama3" or "yarn". With
        "proportional", only the fastest share of them turns at all.
      settings: those of its kind, as sorted pairs under Hugging Face's names.
    """

    theta: float = 10000.0
    kind: str = "default"
    settings: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def from_hf(
        cls, given: Mapping[str, Any] | None, theta: float, context: int, also: Sequence[str] = ()
    ) -> "Rope":
        """Reads `rope_parameters` or `rope_scaling`.

        `theta` and `context` fill its gaps. It may `also` have these settings, whatever its kind.
        """
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in (given or {}).items()
            if value is not None
        }
        theta = settings.pop("rope_theta", theta)
        kind_by_older_name = settings.pop("type", "default")
        kind = settings.pop("rope_type", kind_by_older_name)
        if kind not in _SETTINGS_BY_KIND:
            known = ", ".join(_SETTINGS_BY_KIND)
            raise UsageError(f"rope_type {kind!r} is not supported; these are: {known}.")
        needed, optional = _SETTINGS_BY_KIND[kind]
        if _ORIGINAL in needed:
            settings.setdefault(_ORIGINAL, context)
        if settings.get(_SHARE) == 1 and _SHARE not in also:
            del settings[_SHARE]
        for name in sorted(settings):
            if name not in (*needed, *optional, *also):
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
        """From [L] positions to [2, L, 1, frequencies] cosines and sines, for `rotate`."""
        frequencies, amplitude = self.frequencies(size)
        radians = positions[:, None, None] * frequencies
        angles = amplitude * jnp.stack([jnp.cos(radians), jnp.sin(radians)])
        # Without the barrier, XLA computes these again for every head of every layer.
        return jax.lax.optimization_barrier(angles)

    def frequencies(self, size: int) -> tuple[np.ndarray, float]:
        """Radians per position for heads of this size, and the factor on the cosines and sines.

        Each frequency f becomes w·f/factor + (1 − w)·f. For "linear", w = 1. For "llama3" and
        "yarn" (Peng et al., 2023), w goes from 0 for fast frequencies to 1 for slow ones.
        """
        settings = dict(self.settings)
        factor = settings.get("factor", 1)
        turning = int(size * settings.get(_SHARE, 1))
        if self.kind != "proportional":
            size = turning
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
        stretched[turning // 2 :] = 0
        return stretched.astype(np.float32), amplitude


NO_ROTATION = Rope(kind="proportional", settings=((_SHARE, 0),))


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns [L, heads, E] vectors by `Rope.angles`. It pairs the halves of the part that turns."""
    cos, sin = angles
    half = cos.shape[-1]
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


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
