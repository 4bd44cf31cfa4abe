"""An update's loss and gradient from flat rows, through the reference model. Nothing is packed."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax import estimators
from agentrl_jax.estimators import groups
from tests import reference
from tests.toys import CONFIG

_ROWS, _SEQUENCES, _LENGTH = 32, 40, 128  # The same for all batches, so that little is compiled.
_LOSSES = {
    "turn": estimators.turn_loss,
    "ppo": estimators.ppo_loss,
    "sequence": estimators.sequence_loss,
}


class Loss(NamedTuple):
    """The settings of a method that decide its objective."""

    loss: str = "turn"
    clip_low: float = 0.03
    clip_high: float = 0.04
    aggregation: str = "seq-mean-token-mean"
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    entropy_scaling: bool = False
    turns_once: bool = False
    credit: str = "tree"
    value_weight: float = 0.5


def update(settings, batch, params, old_params, frozen=None):
    """The loss and gradient at `params`, for rows that `old_params` sampled."""
    tokens, rows = _rows(batch, settings.turns_once)
    rows["weights"] = estimators.token_weights(rows["mask"], settings.aggregation)
    if settings.aggregation.endswith("norm"):
        rows["weights"] *= _LENGTH / batch.response_limit
    if settings.entropy_scaling:
        entropy = np.ravel(_entropies(params, tokens, batch.temperature))[rows["place"]]
        rows["advantage"] *= groups.entropy_factors(entropy, rows["mask"])
    weights = params, old_params, frozen or params
    return _loss(settings._replace(aggregation=""), *weights, batch.temperature, tokens, rows)


def seen_by(tree, node):
    """All tokens from the start of a node's context to its end."""
    before = seen_by(tree, tree.context[node]) if tree.context[node] >= 0 else []
    return [*before, *tree.tokens[tree.span(node)].tolist()]


def _rows(batch, turns_once):
    """One sequence per turn, with all that it sees. One row per leaf, with its places in those."""
    sequences = np.zeros((_SEQUENCES, _LENGTH), int)
    kinds = {"place": int, "mask": bool, "first": bool, "advantage": float, "target": float}
    rows = {name: np.zeros((_ROWS, _LENGTH), kind) for name, kind in kinds.items()}
    sequence_count = row = 0
    for rollout in batch:
        tree, places = rollout.tree, {}
        for node in tree.paths:
            seen = seen_by(tree, node)
            sequences[sequence_count, : len(seen)] = seen
            end = sequence_count * _LENGTH + len(seen)
            places[node] = np.arange(end - tree.length[node], end)
            sequence_count += 1
        for leaf in tree.leaves:
            column = 0
            for node in tree.paths[leaf][1:]:
                span = slice(column, column + tree.length[node])
                column = span.stop
                sharing = [leaf]
                if turns_once:
                    sharing = [other for other in tree.leaves if node in tree.paths[other]]
                if leaf != sharing[0]:
                    continue
                sampled = tree.sampled[tree.span(node)]
                by_row = rollout.per_row["advantage"][sharing].mean()
                rows["place"][row, span] = places[node]
                rows["mask"][row, span] = sampled
                rows["first"][row, span.start + sampled.argmax()] = True
                rows["advantage"][row, span] = rollout.per_turn["advantage"][node] + by_row
                if "value_target" in rollout.per_turn:
                    rows["target"][row, span] = rollout.per_turn["value_target"][node]
            row += 1
    return sequences, rows


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.value_and_grad, argnums=1)
def _loss(settings, params, old_params, frozen, temperature, tokens, rows):
    def in_rows(values):
        return values.ravel()[rows["place"]]

    def logprobs(weights):
        score = jax.vmap(reference.padded_logprobs, (None, None, 0, None))
        return in_rows(score(CONFIG, weights, tokens, temperature))

    new, weights = logprobs(params), rows["weights"]
    turn_ids = estimators.turn_ids_from_mask(rows["mask"])
    clips = {"clip_low": settings.clip_low, "clip_high": settings.clip_high}
    surrogate = _LOSSES[settings.loss]
    loss = surrogate(new, logprobs(old_params), rows["advantage"], turn_ids, weights, **clips).loss
    if settings.kl_weight:
        loss += settings.kl_weight * estimators.kl_penalty(new, logprobs(frozen), weights)
    if settings.entropy_weight:
        entropy = in_rows(_entropies(params, tokens, temperature))
        loss -= settings.entropy_weight * (weights * entropy).sum()
    if settings.credit == "critic":
        head = params["value_head"]
        values = _logits_before(params | {"lm_head": head[None, :-1]}, tokens) + head[-1]
        squares = (in_rows(values) - rows["target"]) ** 2
        loss += settings.value_weight * squares.mean(where=rows["first"])
    return loss


def _entropies(params, tokens, temperature):
    table = jax.nn.log_softmax(_logits_before(params, tokens) / temperature)
    return -(jnp.exp(table) * table).sum(axis=-1)


def _logits_before(params, tokens):
    """[S, T, V] those that predict each token."""
    logits = jax.vmap(reference.logits, (None, None, 0))(CONFIG, params, tokens)
    return jnp.roll(logits, 1, axis=1)
