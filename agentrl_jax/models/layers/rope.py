"""Rotary position embeddings, and the ways in which they are stretched to longer contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from agentrl_jax.base.errors import UsageError

_ORIGINAL = "original_max_position_embeddings"
# For each kind, the settings that it needs and those that it may have.
_SETTINGS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), ()),
    "yarn": (("factor", _ORIGINAL), ("attention_factor", "beta_fast", "beta_slow", "truncate")),
}


@dataclasses.dataclass(frozen=True)
class Rope:
    """`settings` are those of its `kind`, under Hugging Face's names."""

    theta: float = 10000.0
    kind: str = "default"
    settings: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def from_hf(cls, given: Mapping[str, Any] | None, theta: float, context: int) -> "Rope":
        """Reads `rope_parameters` or `rope_scaling`. `theta` and `context` fill its gaps."""
        rest = {name: value for name, value in (given or {}).items() if value is not None}
        theta, kind = (
            rest.pop("rope_theta", theta),
            rest.pop("rope_type", rest.pop("type", "default")),
        )
        if kind not in _SETTINGS:
            raise UsageError(
                f"rope_type {kind!r} is not supported; these are: {', '.join(_SETTINGS)}."
            )
        needed, optional = _SETTINGS[kind]
        rest = ({_ORIGINAL: context} if _ORIGINAL in needed else {}) | rest
        if rest.get("partial_rotary_factor") == 1:
            del rest["partial_rotary_factor"]
        if unknown := sorted(rest.keys() - {*needed, *optional}):
            raise UsageError(f"The rope setting {unknown[0]} is not supported with {kind!r}.")
        if missing := [name for name in needed if name not in rest]:
            raise UsageError(f"rope_type {kind!r} needs {missing[0]}.")
        return cls(float(theta), kind, tuple(sorted(rest.items())))

    def scaling(self) -> dict[str, Any]:
        return {"rope_type": self.kind, **dict(self.settings)}

    def reach(self) -> int:
        """The context that YaRN stretches to. Model cards add it and leave the old limit."""
        settings = dict(self.settings)
        return int(settings["factor"] * settings[_ORIGINAL]) if self.kind == "yarn" else 0

    def frequencies(self, size: int) -> tuple[np.ndarray, float]:
        """[size/2] radians per position, and the factor on the cosines and sines.

        Each frequency f becomes w·f/factor + (1 − w)·f. For `linear`, w = 1. For `llama3` and
        `yarn` (Peng et al., 2023), w goes from 0 for fast frequencies to 1 for slow ones.
        """
        plain = 1 / np.float32(self.theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)
        s, stretched, amplitude = dict(self.settings), np.ones(size // 2), 1.0
        if self.kind == "llama3":
            turns, low, high = (
                s[_ORIGINAL] * plain / math.tau,
                s["low_freq_factor"],
                s["high_freq_factor"],
            )
            stretched = (high - turns) / (high - low)
        elif self.kind == "yarn":
            first, last = (
                size * math.log(s[_ORIGINAL] / (turns * math.tau)) / (2 * math.log(self.theta))
                for turns in (s.get("beta_fast", 32), s.get("beta_slow", 1))
            )
            if s.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, size - 1)
            stretched = (np.arange(size // 2) - first) / (last - first or 0.001)
            amplitude = s.get("attention_factor", 1 + 0.1 * math.log(max(s["factor"], 1)))
        share = np.clip(stretched, 0, 1)
        return (plain * (1 - share + share / s.get("factor", 1))).astype(np.float32), amplitude
