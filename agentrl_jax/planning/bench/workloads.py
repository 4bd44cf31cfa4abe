"""Fixed amounts of work for benchmarks, played through the real engine."""

import dataclasses
import functools
import random
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from agentrl_jax.agents.notes import Notes
from agentrl_jax.agents.path_state import PathState, Transition
from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import End
from agentrl_jax.envs.reward import Score
from agentrl_jax.methods.compose import MethodOptions
from agentrl_jax.methods.presets import PRESETS
from agentrl_jax.tools.executor import Job, Outcome


@dataclasses.dataclass(frozen=True)
class Workload:
    """Each path has `turns` turns of exactly `turn_tokens`, with an observation between two."""

    method: MethodOptions
    prompts_per_step: int
    prompt_tokens: int
    turn_tokens: int
    turns: int = 1
    observation_tokens: int = 0


_GRPO = dataclasses.replace(MethodOptions(**PRESETS["grpo"]), chains=8, kl_weight=0)
WORKLOADS = {
    "w1": Workload(_GRPO, 2, 256, 64),
    "w2": Workload(MethodOptions(), 1, 256, 32, turns=4, observation_tokens=128),
    "slow_tools": Workload(
        MethodOptions(chains=4, branches=2), 16, 64, 16, turns=3, observation_tokens=32
    ),
}


def latency(tokens: Sequence[int]) -> float:
    """Of the call that a turn makes, in medians. It is log-normal: one in 100 takes over 10."""
    return random.Random(_digest(tokens)).lognormvariate(0, 1)


class FixedRules(Rules):
    """Random prompts and observations, no stop token, and a reward that is a hash of the path.

    Attributes:
      median_wait: of a tool call, in seconds.
    """

    def __init__(self, workload: Workload, vocab_size: int):
        self._workload, self._vocab_size, self.depth = workload, vocab_size, workload.turns
        observed = (workload.turns - 1) * workload.observation_tokens
        self.longest_prompt = workload.prompt_tokens
        self.longest_response = workload.turns * workload.turn_tokens + observed
        self.context = self.longest_prompt + self.longest_response
        self.median_wait, self._tokens, self._attended = 0.0, 0, 0

    @staticmethod
    def task(position: int) -> Task:
        return Task(str(position), (), "bench")

    def stop_table(self, vocab_size: int) -> np.ndarray:
        return np.zeros((1, vocab_size), np.int32)

    def start(self, task: Task, hint: str = "") -> tuple[PathState, list[int]]:
        prompt = self._draw(int(task.question), self.longest_prompt)
        self._count(0, len(prompt))
        return PathState(task, len(prompt)), prompt

    def fits(self, task: Task) -> bool:
        return True

    def notes(self, before: PathState, after: PathState) -> Notes:
        return Notes({}, {}, 0)

    def budget(self, state: PathState) -> int:
        return self._workload.turn_tokens

    def after_segment(self, state: PathState, tokens: Sequence[int], stopped: bool) -> Transition:
        state = self._longer(state, tokens, response=state.response + str(tokens))
        if state.episode.calls + 1 == self.depth:
            return Transition(state.recorded(end=End.FINISHED))
        return Transition(state, jobs=[Job("The tool", functools.partial(self._tool, tokens))])

    def after_calls(self, state: PathState, outcomes: Sequence[Outcome]) -> Transition:
        ((tokens, error, *_),) = outcomes
        if error:
            raise UsageError(f"The workload's tool failed: {error}. Raise --tool_timeout.")
        state = self._longer(state, tokens).recorded(calls=state.episode.calls + 1)
        return Transition(state, tokens, opens_turn=True, events=["tool_calls"])

    def scorer(self, state: PathState, *, training: bool) -> Job:
        return Job("The scorer", lambda: Score(zlib.crc32(state.response.encode()) / 2**32))

    def take_counts(self) -> tuple[int, int]:
        """Since the last call: unique tokens, and pairs of a token and one that it sees."""
        counts, self._tokens, self._attended = (self._tokens, self._attended), 0, 0
        return counts

    def _tool(self, tokens: Sequence[int]) -> list[int]:
        time.sleep(self.median_wait * latency(tokens))
        return self._draw(_digest(tokens), self._workload.observation_tokens)

    def _draw(self, seed: int, count: int) -> list[int]:
        return np.random.default_rng(seed).integers(self._vocab_size, size=count).tolist()

    def _longer(self, state: PathState, tokens: Sequence[int], **changes: Any) -> PathState:
        self._count(state.context_tokens, len(tokens))
        return dataclasses.replace(state.longer(len(tokens)), **changes)

    def _count(self, context: int, new: int) -> None:
        self._tokens += new
        self._attended += new * context + new * (new + 1) // 2


def _digest(tokens: Sequence[int]) -> int:
    return zlib.crc32(np.asarray(tokens, np.int32).tobytes())
