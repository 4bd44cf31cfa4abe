"""The two steps of an update, as pure functions: a micro-batch's gradient, and the optimiser."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from agentrl_jax import estimators
from agentrl_jax.base.errors import blamed
from agentrl_jax.estimators.rows import UNTRAINED
from agentrl_jax.learner.forward import Forward, Outputs, run_and_count
from agentrl_jax.learner.minibatch import MicroBatch
from agentrl_jax.learner.objective import Objective
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.usage import Usage
from agentrl_jax.parallel import sharding
from agentrl_jax.rollout.batch import ADVANTAGE
from agentrl_jax.tree.packing import PADDING, row_table


class Sums(NamedTuple):
    """Numbers that add up over micro-batches and replicas.

    Attributes:
      loss: the objective's.
      parts: named parts of the loss.
      over_tokens: named sums over the trained tokens.
      usage: of any experts.
    """

    loss: jax.Array
    parts: Mapping[str, jax.Array]
    over_tokens: Mapping[str, jax.Array]
    usage: Usage | None = None


def gradient(
    forward: Forward, objective: Objective, params: Params, base: Params | None, micro: MicroBatch
) -> tuple[Params, Sums]:
    """One sequence's part of the gradient. The model runs on its trees, and the loss on rows."""

    def loss_of(params: Params) -> tuple[jax.Array, Sums]:
        outputs, usage = run_and_count(
            forward,
            lora.attach(base, params) if base else params,
            micro.packed,
            temperature=micro.temperature,
            truncation=micro.truncation,
            entropy="entropy" in objective.columns,
        )
        rows = _as_rows(micro, outputs, objective.aggregation)
        with blamed("The loss"):
            value = objective(rows)
        count = (rows["turn_ids"] != UNTRAINED).sum()
        # A mean over no tokens may be NaN.
        over_tokens = {name: jnp.where(count, x * count, 0) for name, x in value.means.items()}
        if "old" in rows:
            over_tokens["logprob_gap"] = jnp.abs(rows["old"] - rows["sampler"]).sum()
        return value.loss, Sums(value.loss, value.parts, over_tokens, usage)

    return jax.grad(loss_of, has_aux=True)(params)


def accumulate(
    forward: Forward,
    objective: Objective,
    params: Params,
    base: Params | None,
    total: Params,
    micro: MicroBatch,
) -> tuple[Params, Sums]:
    """Adds the gradients of all replicas' sequences to `total`. It runs on each device."""
    added, sums = gradient(forward, objective, params, base, micro)
    total = jax.tree.map(jnp.add, total, sharding.replica_totals(added))
    return total, jax.tree.map(lambda x: sharding.total(x, *sharding.REPLICA), sums)


def zero_gradient(params: Params) -> Params:
    return jax.tree.map(jnp.zeros_like, params)


@jax.named_scope("optimizer")
def apply(
    optimizer: optax.GradientTransformation,
    params: Params,
    optimizer_state: optax.OptState,
    gradient: Params,
    loss: jax.Array,
    extra_args: Mapping[str, Any],
) -> tuple[Params, optax.OptState, dict[str, jax.Array]]:
    """One step of the optimiser. If the gradient or the loss is not finite, nothing changes.

    It must see whole arrays. Within `shard_map`, a norm would be that of one shard.
    """
    norm = optax.tree.norm(gradient)
    with blamed("The optimiser"):
        changes, new_state = optax.with_extra_args_support(optimizer).update(
            gradient, optimizer_state, params, **{"value": loss, **extra_args}
        )
    new_params = optax.apply_updates(params, changes)
    is_finite = jnp.isfinite(norm) & jnp.isfinite(loss)
    params, optimizer_state = optax.tree.where(
        is_finite, (new_params, new_state), (params, optimizer_state)
    )
    return params, optimizer_state, {"grad_norm": norm, "skipped_updates": ~is_finite}


def _as_rows(micro: MicroBatch, outputs: Outputs, aggregation: str) -> dict[str, jax.Array]:
    """The model's outputs and the micro-batch's columns as [R, W] rows, with 0 where untrained."""
    columns = dict(micro.per_token)
    columns |= {name: x for name, x in outputs._asdict().items() if x is not None}
    if "old" in columns:
        current = jax.lax.stop_gradient(outputs.logprobs)
        columns["old"] = jnp.where(micro.on_policy, current, columns["old"])
        is_replayed = jnp.isnan(columns["sampler"])  # A store does not keep the sampler's.
        columns["sampler"] = jnp.where(is_replayed, columns["old"], columns["sampler"])

    table = row_table(micro.packed, micro.width)
    trained = table != PADDING
    rows = {name: jnp.where(trained, jnp.asarray(x)[table], 0) for name, x in columns.items()}
    rows["turn_ids"] = estimators.turn_ids_from_mask(trained)
    rows["weights"] = jnp.where(trained, micro.per_row["weight"][:, None], 0)
    if aggregation == "turn-mean":
        rows["weights"] /= jnp.maximum(jax.vmap(_turn_sizes)(rows["turn_ids"]), 1)
    if ADVANTAGE in micro.per_row:
        rows[ADVANTAGE] += jnp.where(trained, micro.per_row[ADVANTAGE][:, None], 0)
    if "advantage_scale" in rows:
        rows[ADVANTAGE] *= rows["advantage_scale"]
    if "clip_scale" in rows:  # A loss may divide by it, or take its logarithm.
        rows["clip_scale"] = jnp.where(trained, rows["clip_scale"], 1)
    else:
        rows["clip_scale"] = jnp.ones(())
    return rows


def _turn_sizes(turn_ids: jax.Array) -> jax.Array:
    """[W] for each token of a row, the tokens of its turn."""
    return jax.ops.segment_sum(jnp.ones_like(turn_ids), turn_ids, len(turn_ids))[turn_ids]
