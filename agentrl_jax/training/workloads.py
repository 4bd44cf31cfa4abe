"""Fixed amounts of work for benchmarks, played through the real engine."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import End, Episode, Rules, Transition
from agentrl_jax.envs.executor import Job
from agentrl_jax.envs.reward import Score
from agentrl_jax.methods.method import PRESETS, MethodOptions


@dataclasses.dataclass(frozen=True)
class Workload:
    """Per step: `prompts` trees, each path with exactly `new_tokens` sampled tokens."""

    prompts: int
    prompt_tokens: int
    new_tokens: int
    method: MethodOptions


_GRPO = dataclasses.replace(MethodOptions(**PRESETS["grpo"]), chains=8, kl_weight=0)
WORKLOADS = {"w1": Workload(2, 256, 64, _GRPO)}


class FixedRules(Rules):
    """Random prompts, no stop token, and a reward that is a hash of the sampled tokens."""

    def __init__(self, workload: Workload, vocab_size: int):
        self._workload, self._vocab_size = workload, vocab_size
        self.longest_prompt, self.longest_response = workload.prompt_tokens, workload.new_tokens
        self.context, self.depth = self.longest_prompt + self.longest_response, 1

    @staticmethod
    def task(position: int) -> Task:
        return Task(str(position), (), "bench")

    def stop_table(self, vocab_size: int) -> np.ndarray:
        return np.zeros((1, vocab_size), np.int32)

    def start(self, task: Task) -> tuple[Episode, list[int]]:
        rng = np.random.default_rng(int(task.question))
        prompt = rng.integers(self._vocab_size, size=self.longest_prompt).tolist()
        return Episode(task, len(prompt)), prompt

    def budget(self, episode: Episode) -> int:
        return self._workload.new_tokens

    def after_segment(self, episode: Episode, tokens: Sequence[int], stopped: bool) -> Transition:
        ended = Episode(episode.task, episode.prompt_tokens, len(tokens), response=str(tokens))
        return Transition(dataclasses.replace(ended, end=End.FINISHED))

    def scorer(self, episode: Episode, *, training: bool) -> Job:
        return Job("The scorer", lambda: Score(zlib.crc32(episode.response.encode()) / 2**32))
