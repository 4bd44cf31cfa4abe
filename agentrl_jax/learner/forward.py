"""The model's pass over one packed sequence: a pure function for one device."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.learner.state import VALUE_HEAD
from agentrl_jax.models import decoder
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.layers import delta_rule
from agentrl_jax.models.layers.logprobs import token_logprobs
from agentrl_jax.models.layers.tree_attention import tree_attention
from agentrl_jax.models.layers.truncation import NO_TRUNCATION, Truncation
from agentrl_jax.models.parts.scope import Pass
from agentrl_jax.models.usage import Usage
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.tree.packing import Packed


@dataclasses.dataclass(frozen=True)
class Forward:
    """How the learner runs the model. Longer sequences than `keep_tokens` recompute each layer."""

    config: ModelConfig
    dtype: str
    keep_tokens: int
    chip: Chip | None = None


class Outputs(NamedTuple):
    """[M] for each entry: its log-probability, and maybe the entropy and value before it.

    `states` are the [M, D] last hidden states before it, if they were asked for.
    """

    logprobs: Any
    entropy: Any
    values: Any
    states: Any = None


def run_model(forward: Forward, weights: Params, packed: Packed, **settings: Any) -> Outputs:
    """The outputs of `run_and_count`."""
    outputs, _ = run_and_count(forward, weights, packed, **settings)
    return outputs


def run_and_count(
    forward: Forward,
    weights: Params,
    packed: Packed,
    *,
    temperature: float,
    truncation: Truncation = NO_TRUNCATION,
    entropy: bool = False,
    states: bool = False,
) -> tuple[Outputs, Usage | None]:
    """Runs the model on `packed`, with its head only at the sampled tokens. Padding gets 0."""
    packed = jax.tree.map(jnp.asarray, packed)
    length = len(packed.tokens)
    hidden, usage = decoder.forward(
        forward.config,
        weights,
        packed.tokens,
        tree_pass(packed, forward.dtype, forward.chip),
        dtype=forward.dtype,
        routes=packed.routes,
        rematerialize=length > forward.keep_tokens,
    )
    sampled = jnp.zeros(length, bool).at[packed.source].max(packed.is_entry)
    # The sampled tokens move to the front, so that the head can stop after them.
    (targets,) = jnp.nonzero(sampled, size=length)
    before_targets = hidden[packed.previous[targets]]
    with jax.named_scope("logits"):
        logprobs, entropies = token_logprobs(
            before_targets,
            decoder.output_weights(weights),
            packed.tokens[targets],
            sampled.sum(),
            dtype=forward.dtype,
            temperature=temperature,
            truncation=truncation,
            entropy=entropy,
            cap=forward.config.ends.logit_cap,
        )
    values = None
    if VALUE_HEAD in weights:
        head = weights[VALUE_HEAD]
        values = (before_targets * head[:-1]).sum(axis=1) + head[-1]
    place = jnp.cumsum(sampled)[packed.source] - 1
    by_target = Outputs(logprobs, entropies, values)
    outputs = jax.tree.map(lambda x: jnp.where(packed.is_entry, x[place], 0), by_target)
    return outputs._replace(states=before_targets[place] if states else None), usage


def tree_pass(packed: Packed, dtype: str, chip: Chip | None) -> Pass:
    """In which each token sees its ancestors."""

    def attend(q: jax.Array, k: Any, v: Any, shared: Any, size: Any) -> tuple[jax.Array, Any]:
        if k is None:
            k, v = shared
        window = None if size is None else (packed.positions, size)
        out = tree_attention(q, k, v, packed.subtree_end, window=window, dtype=dtype, chip=chip)
        return out, (k, v)

    def recur(inputs: delta_rule.Inputs, _: None) -> tuple[jax.Array, None]:
        return delta_rule.over_tree(inputs, packed.previous, packed.positions, packed.chunks), None

    return Pass(packed.positions, packed.is_real, attend, recur, chip)
