"""The host loop that grows trees. It is the only impure part of a rollout."""

import collections
import dataclasses
import functools
import heapq
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import chex
import jax
import numpy as np

from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import Halt, blamed
from agentrl_jax.base.options import Options, option
from agentrl_jax.data.tasks import Task
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.parallel import hosts, preemption
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.capacity import pool_size
from agentrl_jax.rollout.growing import GrowingTree
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.pool import Pool, Slot
from agentrl_jax.rollout.programs import DECODE_STEPS
from agentrl_jax.rollout.runner import Runner
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.tools.executor import Executor
from agentrl_jax.tree.tree import stack_turns
from agentrl_jax.tree.turns import Turns

PREFILL_SIZES = (1, 4, 16, 64)  # Slots per call. Each size is one compiled program.
_STEPS_WHILE_WAITING = 8  # Per decode call, while a tool's answer could fill an empty slot.
_TREES_PER_BRANCHING = 8


@dataclasses.dataclass(frozen=True)
class EngineOptions(Options):
    decode_slots: int = option(64, "Paths that each replica decodes at once.", low=1)
    kv_tokens: int | None = option(
        None, "Size of each replica's KV pool. Unset: by the free memory.", low=1
    )
    tool_timeout: float = option(60.0, "Seconds that a tool or scorer may take.", low=0.001)
    tool_workers: int = option(64, "Tool and scorer calls that may run at once.", low=1)
    deterministic: bool = option(False, "Wait for all tools, so that runs repeat bit for bit.")

    def trees_at_once(self, trees: int, replicas: int) -> int:
        """The most of a call's trees that a replica has any use for holding."""
        return min(-(-trees // replicas), 2 * self.decode_slots)


class Engine:
    """Grows one tree per task. `most_trees` is the most tasks that a call will bring."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        replicas: Replicas,
        rules: Rules,
        growth: Growth,
        sampling: Sampling,
        options: EngineOptions,
        most_trees: int,
        reserved_bytes: int = 0,
    ):
        config.check_mesh(replicas.shape)
        self.rules, self.growth, self.options = rules, growth, options
        self.local_replicas = replicas.local().count
        trees = options.trees_at_once(most_trees, replicas.count)
        self.pool = pool_size(
            config, dtype, replicas, rules, growth, options.kv_tokens, trees, reserved_bytes
        )
        self.runner = Runner(
            config,
            dtype,
            sampling,
            rules.stop_table(config.vocab_size),
            replicas,
            head_entropy=growth.head_entropy,
            pages=self.pool.pages,
            pages_per_path=self.pool.per_path,
        )
        self.decode_sizes = decode_sizes(options.decode_slots, replicas.chip.platform)
        pick = functools.partial(_pick, growth)
        self.pick = jax.jit(jax.vmap(pick, (None, 0, 0)))

    @jax.profiler.annotate_function
    def grow(
        self,
        params: Params,
        tasks: Sequence[Task],
        key: np.ndarray,
        *,
        training: bool,
        on_tree: Callable[[], None] = lambda: None,
        rules: Rules | None = None,
    ) -> tuple[list[Rollout], collections.Counter[str]]:
        """Returns a rollout per task, in order, and counts of events and tokens.

        Each host grows its share at its own pace, and all return the rollouts of all.

        Args:
          params: the policy, shared over the replicas.
          tasks: their prompts fit the rules' limit.
          key: from `step_key`.
          training: passed to the scorer.
          on_tree: called whenever this host finishes a tree.
          rules: the engine's own, `capped`.

        Raises:
          Preempted, Halt: on every host, if one was told to stop or cannot go on.
        """
        options, own = self.options, {i: tasks[i] for i in hosts.own_share(len(tasks))}
        share: tuple[dict[int, Rollout], collections.Counter[str]] | BaseException
        self.runner.load(params)
        try:
            with (
                Executor(workers=options.tool_workers, timeout=options.tool_timeout) as executor,
                preemption.interruptible(),
            ):
                share = _Loop(
                    self, rules or self.rules, executor, own, key, training, on_tree
                ).run()
        except (preemption.Preempted, Halt) as stop:
            share = stop
        finally:
            self.runner.unload()
        rollouts, counts = dict[int, Rollout](), collections.Counter[str]()
        for part in hosts.exchange(share):
            if isinstance(part, BaseException):
                raise part
            rollouts, counts = rollouts | part[0], counts + part[1]
        return [rollouts[i] for i in range(len(tasks))], counts


def decode_sizes(most: int, platform: str) -> list[int]:
    """Slots per decode call. An empty slot costs a CPU nearly as much as a full one."""
    first = (4, 8, 16, 24) if platform == "cpu" else (16,)
    later = (size << i for size in (32, 48) for i in range(most.bit_length()))
    return sorted({min(size, most) for size in (*first, *later)})


def step_key(seed: int, step: int) -> np.ndarray:
    """The raw JAX key for one step's rollouts."""
    return np.random.SeedSequence([seed, step]).generate_state(2)


class _Loop:
    """The state of one call of `Engine.grow`."""

    def __init__(
        self,
        engine: Engine,
        rules: Rules,
        executor: Executor,
        tasks: Mapping[int, Task],
        key: np.ndarray,
        training: bool,
        on_tree: Callable[[], None],
    ):
        self.engine, self.executor, self.key, self.on_tree = engine, executor, key, on_tree
        self.counts = collections.Counter[str]()
        self.pools = [Pool(engine.pool, self.on_eviction) for _ in range(engine.local_replicas)]
        self.evicted: list[tuple[int, GrowingTree]] = []  # A heap, oldest first.
        self.finished: dict[int, Rollout] = {}
        self.total = len(tasks)
        start = functools.partial(
            GrowingTree, training=training, submit=executor.submit, counts=self.counts
        )
        self.unstarted = (start(i, t, rules, engine.growth) for i, t in tasks.items())

    def run(self) -> tuple[dict[int, Rollout], collections.Counter[str]]:
        while len(self.finished) < self.total:
            self.admit()
            evictions = self.counts["evictions"]
            busy = self.work() or self.counts["evictions"] > evictions
            self.take_outcomes(wait=not busy)
            self.branch_or_finish()
        return self.finished, self.counts

    def on_eviction(self, tree: GrowingTree) -> None:
        self.counts["evictions"] += 1
        heapq.heappush(self.evicted, (tree.number, tree))

    def admit(self) -> None:
        slots = self.engine.options.decode_slots
        while roomy := [pool for pool in self.pools if pool.has_room(slots)]:
            tree = heapq.heappop(self.evicted)[1] if self.evicted else next(self.unstarted, None)
            if not tree:
                return
            min(roomy, key=lambda pool: len(pool.trees)).trees.append(tree)

    def work(self) -> bool:
        """Runs one program, if any turn needs it. Prefill waits, and piles up, while it can."""
        most = self.engine.options.decode_slots
        decodes = [_first(most, pool.decode_work(DECODE_STEPS)) for pool in self.pools]
        prefills = [_first(PREFILL_SIZES[-1], pool.prefill_work()) for pool in self.pools]
        if any(own and len(ready) < most for own, ready in zip(prefills, decodes, strict=True)):
            self.prefill(prefills)
            return True
        if self.executor.pending and min(map(len, decodes)) < most:
            decodes = [_first(most, pool.decode_work(_STEPS_WHILE_WAITING)) for pool in self.pools]
        if any(decodes):
            self.decode(decodes)
        return any(decodes)

    @jax.profiler.annotate_function
    def prefill(self, work: Sequence[list[Slot]]) -> None:
        size = max(n for n in PREFILL_SIZES if n <= 1.5 * max(map(len, work)))
        work = [pool.reserve(slots[:size]) for pool, slots in zip(self.pools, work, strict=True)]
        self.engine.runner.prefill(work, size)
        self.counts["prefilled_tokens"] += sum(s.end - s.start for slots in work for s in slots)

    @jax.profiler.annotate_function
    def decode(self, work: Sequence[list[Slot]]) -> None:
        work = [pool.reserve(slots) for pool, slots in zip(self.pools, work, strict=True)]
        size = next(n for n in self.engine.decode_sizes if n >= max(map(len, work)))
        results, steps = self.engine.runner.decode(work, size, self.key), 0
        for pool, slots, sampled in zip(self.pools, work, results, strict=True):
            for slot, (tokens, logprobs, stop_state, tops) in zip(slots, sampled, strict=True):
                pool.trim(slot.tree, slot.turn)
                slot.tree.add_sampled(slot.turn, tokens, logprobs, stop_state, tops)
                self.counts["sampled_tokens"] += len(tokens)
                steps = max(steps, len(tokens))
        self.counts["slot_steps"] += len(work) * size * steps

    @jax.profiler.annotate_function
    def take_outcomes(self, *, wait: bool) -> None:
        while True:
            for (tree, turn), outcomes in self.executor.collect(wait=wait):
                scored = turn.state.episode.end is not None
                tree.add_outcomes(turn, outcomes)
                for pool in self.pools:
                    if scored and tree in pool.trees:
                        pool.release_path(tree, turn)
            if not (self.engine.options.deterministic and self.executor.pending):
                return
            wait = True

    def branch_or_finish(self) -> None:
        """A round may start no path, and then the next follows at once."""
        while ready := [
            (pool, tree) for pool in self.pools for tree in pool.trees if not tree.open
        ]:
            for pool, tree in ready:
                if not tree.rounds_left:
                    pool.remove(tree)
                    self.finished[tree.number] = tree.freeze()
                    self.on_tree()
            growing = [tree for _, tree in ready if tree.rounds_left]
            for i in range(0, len(growing), _TREES_PER_BRANCHING):
                self.branch(growing[i : i + _TREES_PER_BRANCHING])

    def branch(self, trees: Sequence[GrowingTree]) -> None:
        turns = stack_turns([tree.freeze().tree.turns for tree in trees], _TREES_PER_BRANCHING)
        streams = np.resize(
            [[tree.number, tree.rounds_left] for tree in trees], (len(turns.parent), 2)
        )
        with blamed("The branching function"):
            picks = np.asarray(self.engine.pick(self.key, turns, streams))
        for tree, own in zip(trees, picks.tolist(), strict=False):
            tree.branch(own)


def _first(count: int, slots: Iterable[Slot]) -> list[Slot]:
    return list(itertools.islice(slots, count))


def _pick(growth: Growth, key: jax.Array, turns: Turns, stream: jax.Array) -> jax.Array:
    # Tokens fold in the task and then a node. The root samples nothing, so its stream is free.
    for number in (stream[0], 0, stream[1]):
        key = jax.random.fold_in(key, number)
    takes_round = "round" in inspect.signature(growth.branching).parameters
    when = {"round": growth.rounds + 1 - stream[1]} if takes_round else {}
    picks = growth.branching(turns, key, count=growth.branches, **when)
    chex.assert_shape(picks, (growth.branches,))
    return picks
