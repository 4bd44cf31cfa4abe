"""The bodies of an update: pure functions for one device, on packed trees."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from agentrl_jax.estimators import kl_penalty
from agentrl_jax.estimators.rows import UNTRAINED
from agentrl_jax.methods.method import Objective
from agentrl_jax.models import decoder, lora
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.layers.logprobs import token_logprobs
from agentrl_jax.models.layers.tree_attention import tree_attention
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.tree.packing import Packed

VALUE_HEAD = "value_head"  # [D + 1] weights, and a bias, on the policy's last hidden state.


class TrainState(NamedTuple):
    """All in float32.

    Attributes:
      params: the trained weights. With LoRA, only the adapter. They may include a value head.
      optimizer: Adam's state.
      reference: the starting weights, if a KL penalty or an adapter needs them.
    """

    params: Params
    optimizer: optax.OptState
    reference: Params | None = None

    @property
    def base(self) -> Params | None:
        """What the trained weights adapt, if they are an adapter."""
        return None if "embed_tokens" in self.params else self.reference

    @property
    def with_critic(self) -> Params:
        return lora.attach(self.base, self.params) if self.base else self.params

    @property
    def policy(self) -> Params:
        return {name: x for name, x in self.with_critic.items() if name != VALUE_HEAD}


class Outputs(NamedTuple):
    """[L] for each target: its log-probability, and maybe the entropy and value before it."""

    logprobs: Any
    entropy: Any
    values: Any


class RowInputs(NamedTuple):
    """[R, W] arrays for the loss, in the order of `Packed.rows`.

    A replayed token's `sampler_logprobs` is NaN. Only a turn's first token has a value weight.
    """

    advantages: Any
    turn_ids: Any
    weights: Any
    clip_scale: Any
    sampler_logprobs: Any
    value_targets: Any
    value_weights: Any


class Baselines(NamedTuple):
    """[L] log-probabilities of the targets under other weights.

    Attributes:
      old: under the sampling policy.
      on_policy: [] True while that is still the current policy. `old` is then not read.
      reference: under the frozen weights; read only with a KL penalty.
    """

    old: Any
    on_policy: Any
    reference: Any


class Totals(NamedTuple):
    """Sums over micro-batches and replicas. The last three are sums over the trained tokens."""

    gradient: Params
    loss: jax.Array
    kl: jax.Array
    value_loss: jax.Array
    clipped: jax.Array
    drift: jax.Array
    gap: jax.Array


@dataclasses.dataclass(frozen=True)
class Forward:
    """How the trainer runs the model. Longer sequences than `keep_tokens` recompute each layer."""

    config: ModelConfig
    dtype: str
    temperature: float
    keep_tokens: int
    chip: Chip | None = None
    entropy: bool = False


def target_logprobs(forward: Forward, params: Params, packed: Packed) -> Outputs:
    """Runs the model on `packed`, with its head only at the targets."""

    tokens, positions, ends = map(
        jnp.asarray, (packed.tokens, packed.positions, packed.subtree_end)
    )

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, _: None, size: Any) -> tuple[Any, None]:
        window, dtype = None if size is None else (positions, size), forward.dtype
        return tree_attention(q, k, v, ends, window=window, dtype=dtype, chip=forward.chip), None

    hidden = decoder.forward(
        forward.config,
        params,
        tokens,
        positions,
        attend,
        dtype=forward.dtype,
        rematerialize=len(tokens) > forward.keep_tokens,
    )
    with jax.named_scope("logits"):
        logprobs, entropy = token_logprobs(
            hidden := hidden[packed.sources],
            decoder.output_weights(params),
            jnp.asarray(packed.targets),
            jnp.asarray(packed.num_targets),
            dtype=forward.dtype,
            temperature=forward.temperature,
            entropy=forward.entropy,
        )
    head = params.get(VALUE_HEAD)
    return Outputs(
        logprobs, entropy, None if head is None else (hidden * head[:-1]).sum(axis=1) + head[-1]
    )


def zero_totals(params: Params) -> Totals:
    return Totals(jax.tree.map(jnp.zeros_like, params), *jnp.zeros(6))


def accumulate(
    forward: Forward,
    objective: Objective,
    params: Params,
    base: Params | None,
    totals: Totals,
    packed: Packed,
    rows: RowInputs,
    baselines: Baselines,
) -> Totals:
    """Adds one micro-batch. The model runs on the trees and the loss on their rows."""
    trained = rows.turn_ids != UNTRAINED

    def loss_of(params: Params) -> tuple[jax.Array, tuple]:
        by_target = target_logprobs(forward, lora.attach(base, params) if base else params, packed)
        old = jnp.where(
            baselines.on_policy, jax.lax.stop_gradient(by_target.logprobs), baselines.old
        )
        (logprobs, entropy, values), old = jax.tree.map(
            lambda x: x[packed.row_targets], (by_target, old)
        )
        scale = (
            {"clip_scale": 1.0 if rows.clip_scale is None else rows.clip_scale}
            if objective.scales_clip
            else {}
        )
        out = objective.loss(logprobs, old, rows.advantages, rows.turn_ids, rows.weights, **scale)
        loss, kl, value_loss = out.loss, jnp.zeros(()), jnp.zeros(())
        if objective.kl_weight:
            kl = kl_penalty(logprobs, baselines.reference[packed.row_targets], rows.weights)
        if objective.entropy_weight:
            loss -= objective.entropy_weight * jnp.sum(rows.weights * entropy)
        if values is not None:
            errors = values - rows.value_targets
            value_loss = jnp.sum(rows.value_weights * errors**2)
        gap = jnp.nansum(jnp.where(trained, jnp.abs(old - rows.sampler_logprobs), 0))
        sums = kl, value_loss, out.clip_fraction * trained.sum(), out.approx_kl * trained.sum(), gap
        return loss + objective.kl_weight * kl + objective.value_weight * value_loss, sums

    (loss, sums), gradient = jax.value_and_grad(loss_of, has_aux=True)(params)
    return jax.tree.map(jnp.add, totals, sharding.replica_totals(Totals(gradient, loss, *sums)))


@jax.named_scope("optimizer")
def apply(
    params: Params,
    optimizer: optax.OptState,
    totals: Totals,
    learning_rate: jax.Array,
    *,
    weight_decay: float,
    max_grad_norm: float,
    critic_rate: float | None = None,
) -> tuple[Params, optax.OptState, dict[str, jax.Array]]:
    """One AdamW step on the clipped gradient. If anything is not finite, nothing changes."""
    norm = sharding.global_norm(totals.gradient)
    clipped = optax.tree.scale(jnp.minimum(1, max_grad_norm / norm), totals.gradient)
    direction, moments = optax.scale_by_adam().update(clipped, optimizer)
    moved = jax.tree.map(lambda w, d: w - learning_rate * (d + weight_decay * w), params, direction)
    if critic_rate is not None:
        moved[VALUE_HEAD] = params[VALUE_HEAD] - critic_rate * direction[VALUE_HEAD]
    finite = jnp.isfinite(norm) & jnp.isfinite(totals.loss)
    params, optimizer = optax.tree.where(finite, (moved, moments), (params, optimizer))
    sums = {name: x for name, x in totals._asdict().items() if name != "gradient"}
    return params, optimizer, sums | {"grad_norm": norm, "skipped": ~finite}


def init_optimizer(params: Params) -> optax.OptState:
    return optax.scale_by_adam().init(params)
