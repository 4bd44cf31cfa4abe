"""Runs the compiled programs on slots: builds their arrays, and reads their results back."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from agentrl_jax.base.bound import Bound
from agentrl_jax.models import decoder, lora
from agentrl_jax.models.cache import copy_pages, copy_states, empty_cache
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.layers.paged_attention import NO_POSITION
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.replicas import EACH, SAME, Replicas, stack, unstack
from agentrl_jax.rollout import programs
from agentrl_jax.rollout.capacity import PoolSize
from agentrl_jax.rollout.programs import PREFILL_CHUNK
from agentrl_jax.rollout.routes import Fetch
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.rollout.slots import Slot
from agentrl_jax.rollout.turn import Drawn, Turn

Work = Sequence[Sequence[Slot]]  # For each replica of this host.
_COPIES_PER_CALL = 8


class Runner:
    """Holds the sampling weights and the cache from `load` until `unload`.

    `prefill` and `decode` pad each replica's work to `size` slots, and involve no other host. They
    run on the weights with a given `name`, or without one on the main policy's.
    """

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        replicas: Replicas,
        sampling: Sampling,
        stop_table: np.ndarray,
        pool: PoolSize,
        *,
        head_entropy: bool,
    ):
        local = replicas.local()
        self._replicas = replicas
        self._pages = pool.pages
        self._states = pool.states
        self._table_size = pool.per_path
        self._stop_table = local.share(stop_table)
        self._weights: dict[str | None, decoder.Params] = {}
        self._cache: Any = None

        shapes = lora.policy_shapes(config)
        convert = Bound(decoder.sampling_weights, config=config, dtype=dtype)
        weights = sharding.specs(jax.eval_shape(convert, shapes), in_replica=True)
        self._convert = replicas.compile(convert, (sharding.specs(shapes),), weights)

        model: dict[str, Any] = {"config": config, "dtype": dtype, "chip": replicas.chip}
        cache = PartitionSpec(sharding.REPLICA, sharding.TENSOR)
        allocate = Bound(empty_cache, pages=pool.pages, states=pool.states, **model)
        self._empty_cache = local.compile(allocate, (), cache)
        self._prefill = local.compile(
            Bound(programs.prefill, **model),
            inputs=(weights, cache, EACH),
            outputs=(cache, EACH),
            donate=[1],
        )
        self._copy_pages = local.compile(copy_pages, (cache, EACH, EACH), cache, donate=[0])
        self._copy_states = local.compile(copy_states, (cache, EACH, EACH), cache, donate=[0])
        self._decode = local.compile(
            Bound(programs.decode, sampling=sampling, head_entropy=head_entropy, **model),
            inputs=(weights, SAME, SAME, cache, EACH, EACH),
            outputs=(cache, EACH),
            donate=[3],
        )

    def load(
        self, policy: decoder.Params, others: Mapping[str, decoder.Params] | None = None
    ) -> None:
        """Reshards the main policy's weights, and any others by name. All hosts must call it."""
        self.unload()
        self._weights[None] = self._for_sampling(policy)
        for name, weights in (others or {}).items():
            self._weights[name] = self._for_sampling(weights)
        self._cache = self._empty_cache()

    def unload(self) -> None:
        self._weights = {}
        self._cache = None

    @property
    def is_busy(self) -> bool:
        """Whether a call is still running on the devices."""
        return not all(pool.is_ready() for pool in jax.tree.leaves(self._cache[0]))

    def copy_pages(self, copies: Sequence[Mapping[int, int]]) -> None:
        """For each replica, fills the pages that are keys from those that are their values."""
        self._copy(self._copy_pages, copies, self._pages)

    def copy_states(self, copies: Sequence[Mapping[int, int]]) -> None:
        """As `copy_pages`, for the states of recurrent layers."""
        self._copy(self._copy_states, copies, self._states)

    def prefill(self, work: Work, size: int, name: str | None = None) -> dict[Turn, Fetch]:
        """Caches the slots' inputs, in `size` chunks. It does not wait for the devices.

        Returns:
          With experts, the routes of each slot's turn.
        """
        arrays = stack([self._prefill_slots(slots, size) for slots in work])
        self._cache, on_devices = self._prefill(self._weights[name], self._cache, arrays)
        if on_devices is None:
            return {}
        routes: dict[Turn, Fetch] = {}
        for replica, slots in enumerate(work):
            first = 0
            for slot in slots:
                routes[slot.turn] = functools.partial(_rows, on_devices, replica, first)
                first += slot.chunks * PREFILL_CHUNK
        return routes

    def decode(
        self, work: Work, size: int, key: np.ndarray, name: str | None
    ) -> tuple[list[list[list[Drawn]]], dict[Turn, Fetch]]:
        """Samples new tokens. Returns them by replica, slot and path, and routes as `prefill`."""
        drawn = []
        routes: dict[Turn, Fetch] = {}
        by_replica = unstack(self.start_decode(work, size, key, name))
        for slots, decoded in zip(work, by_replica, strict=True):
            drawn.append(_read(slots, decoded))
            for i, slot in enumerate(slots if decoded.routes is not None else ()):
                routes[slot.turn] = decoded.routes[i, : decoded.count[i]].copy().view
        return drawn, routes

    def start_decode(
        self, work: Work, size: int, key: np.ndarray, name: str | None = None
    ) -> programs.Decoded:
        """Runs the program, and leaves its result on the devices."""
        slots, paths = stack([self._decode_slots(slots, size) for slots in work])
        weights = self._weights[name]
        self._cache, decoded = self._decode(
            weights, self._stop_table, key, self._cache, slots, paths
        )
        return decoded

    def _copy(self, program: Callable, copies: Sequence[Mapping[int, int]], outside: int) -> None:
        for first in range(0, max(map(len, copies)), _COPIES_PER_CALL):
            sources = np.zeros((len(copies), _COPIES_PER_CALL), np.int32)
            targets = np.full_like(sources, outside)
            for replica, pairs in enumerate(copies):
                some = list(pairs.items())[first : first + _COPIES_PER_CALL]
                for i, (target, source) in enumerate(some):
                    sources[replica, i] = source
                    targets[replica, i] = target
            self._cache = program(self._cache, sources, targets)

    def _for_sampling(self, weights: decoder.Params) -> decoder.Params:
        # Waiting frees the conversion's working memory before the pool is allocated.
        return jax.block_until_ready(self._replicas.localize(self._convert(weights)))

    def _prefill_slots(self, slots: Sequence[Slot], size: int) -> programs.PrefillSlots:
        tokens = np.zeros(size * PREFILL_CHUNK, np.int32)
        positions = np.full_like(tokens, NO_POSITION)
        tables = self._tables([], size)
        row = 0
        for slot in slots:
            turn = slot.turn
            first = row * PREFILL_CHUNK
            places = slice(first, first + slot.end - slot.start)
            tokens[places] = turn.inputs[slot.start - turn.position : slot.end - turn.position]
            positions[places] = np.arange(slot.start, slot.end)
            tables[row : row + slot.chunks, : len(turn.pages)] = turn.pages
            row += slot.chunks
        return programs.PrefillSlots(
            tokens=tokens.reshape(size, -1),
            positions=positions.reshape(size, -1),
            tables=tables,
            places=self._places([slot.turn for slot in slots for _ in range(slot.chunks)], size),
        )

    def _decode_slots(
        self, slots: Sequence[Slot], size: int
    ) -> tuple[programs.DecodeSlots, programs.Paths]:
        """The paths are the slots' leaders, and after all of them their followers."""
        leaders = [slot.turn for slot in slots]
        arrays = programs.DecodeSlots(
            token=_column([turn.last_input for turn in leaders], size),
            position=_column([slot.start for slot in slots], size),
            budget=_column([slot.end - slot.start for slot in slots], size),
            stop_state=_column([turn.stop_state for turn in leaders], size),
            tables=self._tables(leaders, size),
            places=self._places(leaders, size),
        )
        members = list(enumerate(leaders))
        members += [(i, turn) for i, slot in enumerate(slots) for turn in slot.followers]
        capacity = programs.path_capacity(size)
        paths = programs.Paths(
            slot=_column([i for i, _ in members], capacity, programs.NO_SLOT),
            tree=_column([slots[i].tree.number for i, _ in members], capacity),
            turn=_column([turn.stream for _, turn in members], capacity),
        )
        return arrays, paths

    def _tables(self, turns: Sequence[Turn], size: int) -> np.ndarray:
        tables = np.zeros((size, self._table_size), np.min_scalar_type(self._pages))
        for row, turn in enumerate(turns):
            tables[row, : len(turn.pages)] = turn.pages
        return tables

    def _places(self, turns: Sequence[Turn], size: int) -> np.ndarray | None:
        return _column([turn.place for turn in turns], size) if self._states else None


def _rows(on_devices: jax.Array, replica: int, first: int) -> np.ndarray:
    return np.asarray(on_devices)[replica, first:]  # JAX keeps the array that it has fetched.


def _column(values: list[Any], size: int, padding: int = 0) -> np.ndarray:
    return np.array(values + [padding] * (size - len(values)), np.int32)


def _read(slots: Sequence[Slot], decoded: programs.Decoded) -> list[list[Drawn]]:
    """Splits one replica's result by slot and by path, with the leader first."""
    is_own = np.arange(programs.DECODE_STEPS) < decoded.count[:, None]
    if not np.isfinite(decoded.logprobs[is_own]).all():
        raise FloatingPointError("The model's logits are not finite.")
    tokens = decoded.tokens[is_own].tolist()
    logprobs = decoded.logprobs[is_own].tolist()
    entropies = [] if decoded.top_entropies is None else decoded.top_entropies[is_own].tolist()
    bounds = itertools.pairwise([0, *np.cumsum(decoded.count).tolist()])
    paths = (
        Drawn(tokens[start:end], logprobs[start:end], stop_state, entropies[start:end])
        for (start, end), stop_state in zip(bounds, decoded.stop_state.tolist(), strict=True)
    )
    by_slot = [[next(paths)] for _ in slots]
    for slot, drawn in zip(slots, by_slot, strict=True):
        drawn += itertools.islice(paths, len(slot.followers))
    return by_slot
