"""Averaging the weights of several models into one export."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from agentrl_jax.agents import agent_file
from agentrl_jax.base.arguments import is_path, path_text, wrong_type
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import build, refuse_unknown
from agentrl_jax.runs.card import merge_card
from agentrl_jax.training.export import ExportOptions, local_output, write_export
from agentrl_jax.training.models import dtype_name
from agentrl_jax.training.policy import Policy, open_policy


def merge(
    models: Sequence[str | os.PathLike],
    output: str | os.PathLike,
    *,
    shares: Sequence[float] | None = None,
    base: str | os.PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Writes a weighted mean of several models as a Hugging Face folder.

        θ = θ_base + Σ share·(θ_model − θ_base)

    The base cancels if the shares add up to 1. The models should have been trained from the same
    weights. They are read a tensor at a time, and the folder is checked as an export is.

    Args:
      models: runs, which stand for their latest checkpoints, or other names that `load_model`
        takes. Adapters are merged in. They must have one shape and one tokenizer.
      output: a local folder, which must be new or empty.
      shares: one number for each model. Unset: equal ones that add up to 1.
      base: the model that they began from. It is needed unless the shares add up to 1.
      **options: `dtype` and `shard_mib`, as for `export`.

    Returns:
      The folder as "output", and the "shares".
    """
    refuse_unknown(options, ("dtype", "shard_mib"), "merge")
    if "dtype" in options:
        options["dtype"] = dtype_name(options["dtype"])
    export_options = build(ExportOptions, options)
    folder = local_output(output)
    if is_path(models) or not isinstance(models, Sequence):
        raise wrong_type("models", "a list of names", models)
    names = [path_text(model, "models") for model in models]
    if len(names) + bool(base) < 2:
        raise UsageError("Name at least two `models`, or one and a `base`.")
    shares = _checked_shares(shares, len(names))
    parts = list(zip(names, shares, strict=True))
    rest = 1 - math.fsum(shares)
    if base:
        parts.append((path_text(base, "base"), rest))
    elif abs(rest) > 1e-6:
        raise UsageError(f"The `shares` add up to {1 - rest:g}. Make that 1, or pass a `base`.")

    policies = [open_policy(name) for name, _ in parts]
    for (name, _), policy in zip(parts, policies, strict=True):
        _check_alike(policy, policies[0], f"{name} and {names[0]}")
    factors = [share for _, share in parts]
    merged = dataclasses.replace(policies[0], tensors=lambda: _sums(policies, factors), saved=None)
    agents = [agent_file.read(policy.folder) for policy in policies[: len(names)]]
    has_one_task = all(agent == agents[0] for agent in agents)
    copied = [agent_file.AGENT_FILE] if has_one_task else []
    write_export(merged, folder.resolve(), export_options, copied=copied, card=merge_card(parts))
    return {"output": str(folder), "shares": shares}


def _checked_shares(shares: Any, count: int) -> list[float]:
    if shares is None:
        return [1 / count] * count
    is_list = isinstance(shares, Sequence | np.ndarray) and len(shares) == count
    if not is_list or not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in shares):
        raise UsageError(f"`shares` needs one finite number for each of the {count} models.")
    return [float(share) for share in shares]


def _check_alike(policy: Policy, first: Policy, both: str) -> None:
    if policy.config != first.config:
        raise UsageError(f"{both} differ in their shape or configuration.")
    if policy.chat.tokenizer.token_texts() != first.chat.tokenizer.token_texts():
        raise UsageError(f"{both} have different tokenizers.")


def _sums(policies: Sequence[Policy], factors: Sequence[float]) -> Iterator[tuple[str, np.ndarray]]:
    for named in zip(*(policy.tensors() for policy in policies), strict=True):
        name, first = named[0]
        total = np.zeros(first.shape, np.float32)
        for (its_name, tensor), factor in zip(named, factors, strict=True):
            if its_name != name:
                raise UsageError(
                    f"One model stores {name} where another stores {its_name}. "
                    "Start a run from each, or merge models that were saved in the same way."
                )
            total += np.float32(factor) * tensor.astype(np.float32)
        yield name, total
