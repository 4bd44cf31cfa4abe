"""Runs the compiled programs on slots: builds their arrays, and reads their results back."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from agentrl_jax.models import decoder, lora
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.paged_attention import (
    NEVER,
    NO_POSITION,
    PAGE,
    PAGES_PER_BLOCK,
    PageTables,
    empty_cache,
)
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.replicas import EACH, SAME, Replicas, stack, unstack
from agentrl_jax.rollout import programs
from agentrl_jax.rollout.pool import Slot
from agentrl_jax.rollout.sampling import Sampling


class Runner:
    """Holds the sampling weights and the cache from `load` until `unload`.

    `prefill` and `decode` take a list of slots for each replica of this host, padded to `size`.
    They involve no other host.
    """

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        sampling: Sampling,
        stop_table: np.ndarray,
        replicas: Replicas,
        *,
        head_entropy: bool,
        pages: int,
        pages_per_path: int,
    ):
        self._hidden_size = config.hidden_size
        self._entries = -(-pages_per_path // PAGES_PER_BLOCK) * PAGES_PER_BLOCK
        self._localize, local, bind = replicas.localize, replicas.local(), functools.partial
        self._stop_table = local.share(stop_table)
        convert, shapes = bind(decoder.sampling_weights, dtype=dtype), lora.policy_shapes(config)
        weights = sharding.specs(jax.eval_shape(convert, shapes), without=sharding.FSDP)
        cache = PartitionSpec(sharding.REPLICA, sharding.TENSOR)
        model: dict[str, Any] = {"config": config, "dtype": dtype, "chip": replicas.chip}
        self._convert = replicas.compile(convert, (sharding.specs(shapes),), weights)
        self._empty_cache = local.compile(bind(empty_cache, pages=pages, **model), (), cache)
        self._prefill = local.compile(
            bind(programs.prefill, **model), (weights, cache, EACH), (cache, EACH), donate=[1]
        )
        self._decode = local.compile(
            bind(programs.decode, sampling=sampling, head_entropy=head_entropy, **model),
            (weights, SAME, SAME, cache, EACH),
            (cache, EACH),
            donate=[3],
        )
        self._weights: Any = None
        self._cache: Any = None

    def load(self, params: decoder.Params) -> None:
        """Reshards the weights for decoding. All hosts must call it."""
        # The conversion's working memory is free again before the pool is allocated.
        self._weights = jax.block_until_ready(self._localize(self._convert(params)))
        self._cache = self._empty_cache()

    def unload(self) -> None:
        self._weights = self._cache = None

    def prefill(self, work: Sequence[Sequence[Slot]], size: int) -> None:
        """Caches the slots' tokens."""
        for slots, states in zip(work, unstack(self.start_prefill(work, size)), strict=True):
            for slot, state in zip(slots, states, strict=False):
                slot.turn.cached, slot.turn.hidden = slot.end, state.copy()

    def decode(
        self, work: Sequence[Sequence[Slot]], size: int, key: np.ndarray
    ) -> list[list[tuple[list[int], list[float], int, list[float]]]]:
        """Returns each slot's new tokens, now cached, their log-probs, stop state and `tops`."""
        results = []
        for slots, out in zip(work, unstack(self.start_decode(work, size, key)), strict=True):
            sampled = []
            for i, (slot, tokens, logprobs, count, hidden, state) in enumerate(
                zip(slots, *out[:-1], strict=False)
            ):
                if not np.isfinite(logprobs[:count]).all():
                    raise FloatingPointError("The model's logits are not finite.")
                slot.turn.cached, slot.turn.hidden = slot.start + int(count), hidden.copy()
                tops = [] if out.tops is None else out.tops[i, :count].tolist()
                sampled.append(
                    (tokens[:count].tolist(), logprobs[:count].tolist(), int(state), tops)
                )
            results.append(sampled)
        return results

    def start_prefill(self, work: Sequence[Sequence[Slot]], size: int) -> jax.Array:
        """Runs the program, and leaves its result on the devices."""
        arrays = stack([self._prefill_slots(slots, size) for slots in work])
        self._cache, hidden = self._prefill(self._weights, self._cache, arrays)
        return hidden

    def start_decode(
        self, work: Sequence[Sequence[Slot]], size: int, key: np.ndarray
    ) -> programs.Decoded:
        """Runs the program, and leaves its result on the devices."""
        arrays = stack([self._decode_slots(slots, size) for slots in work])
        self._cache, out = self._decode(self._weights, self._stop_table, key, self._cache, arrays)
        return out

    def _prefill_slots(self, slots: Sequence[Slot], size: int) -> programs.PrefillSlots:
        tokens = np.zeros((size, programs.PREFILL_CHUNK), np.int32)
        positions = np.full_like(tokens, NO_POSITION)
        for i, (_, turn, start, end) in enumerate(slots):
            tokens[i, : end - start] = turn.node.tokens[start:end]
            positions[i, : end - start] = range(turn.position + start, turn.position + end)
        return programs.PrefillSlots(tokens, positions, self._tables(slots, size))

    def _decode_slots(self, slots: Sequence[Slot], size: int) -> programs.DecodeSlots:
        hidden = np.zeros((size, self._hidden_size), np.float32)
        numbers = np.zeros((size, 5), np.int32)
        for i, (tree, turn, start, end) in enumerate(slots):
            hidden[i] = turn.hidden if start or not turn.parent else turn.parent.hidden
            numbers[i] = turn.position + start, end - start, turn.stop_state, tree.number, turn.id
        position, budget, stop_state = numbers.T[:3]
        tables = self._tables(slots, size)
        return programs.DecodeSlots(hidden, position, budget, stop_state, numbers[:, 3:], tables)

    def _tables(self, slots: Sequence[Slot], size: int) -> PageTables:
        pages = np.zeros((size, self._entries), np.int32)
        starts = np.full((size, self._entries + 1), NEVER, np.int32)
        for i, slot in enumerate(slots):
            own_pages, own_starts = list[int](), list[int]()
            for turn in slot.turn.lineage():
                own_pages += turn.pages
                own_starts += range(turn.position, turn.position + PAGE * len(turn.pages), PAGE)
            pages[i, : len(own_pages)], starts[i, : len(own_pages)] = own_pages, own_starts
        return PageTables(pages, starts)
