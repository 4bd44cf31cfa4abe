"""The generated problems of reasoning-gym (Stojanovski et al., 2025)."""

import pickle
import random
from collections.abc import Iterator
from importlib import resources
from typing import Any

from agentrl_jax.base.errors import Halt, UsageError, import_extra
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.splits import belongs, seed_for
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.episode import Episode
from agentrl_jax.tools.sandbox import Sandbox, SandboxOptions
from agentrl_jax.tools.sandbox_server import SandboxServer

_ATTEMPTS = 200  # To find a question on the right side of the split.
_SECONDS_TO_SCORE = 10


def reasoning_gym(
    options: SandboxOptions, dataset: str = "", partial_credit: bool = False, **arguments: Any
) -> Environment:
    """The `dataset` of that name, with its own `arguments`.

    Some of the library's scorers call `eval` on the answer, so all of them run in the sandbox. Some
    pay a little for any text, so only a full score earns a reward, unless `partial_credit` is set.
    """
    library = import_extra("reasoning_gym", "reasoning-gym", "`env=reasoning_gym`")
    if not dataset:
        raise UsageError("""`env=reasoning_gym` needs `env_args='{"dataset": "chain_sum"}'`.""")
    if arguments.keys() & {"seed", "size"}:
        raise UsageError("reasoning_gym takes no seed or size here. Use `seed` and `limit`.")
    arguments |= {"seed": 0, "size": 1}  # Item i is then made from the seed i.
    try:
        entries = library.create_dataset(dataset, **arguments)
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"reasoning_gym refuses its `env_args`: {error}.") from None
    program = (resources.files(__package__) / "reasoning_scorer.py").read_text("utf-8")
    scorer = SandboxServer(Sandbox(options), program, "reasoning_gym's scorer")

    def generate(name: str) -> Task:
        for attempt in range(_ATTEMPTS):
            entry = entries[seed_for(f"{name}/{attempt}")]
            if belongs(name, entry["question"]):
                answers = (str(entry["answer"]),) if entry["answer"] else ()
                return Task(entry["question"], answers, dataset, columns={"entry": entry})
        raise Halt(f"{dataset} has too few different questions to hold some out for evaluation.")

    async def reward(task: Task, episode: Episode) -> float:
        if episode.answer is None:
            return 0.0
        about = pickle.dumps((dataset, arguments, task.columns["entry"])).hex()
        score = await scorer.ask(episode.answer, about, _SECONDS_TO_SCORE)
        if not isinstance(score, float) or not 0 <= score <= 1:
            return 0.0
        return score if partial_credit or score == 1 else 0.0

    return Environment(
        reward=reward, answer_format="answer_tag", generate=generate, demonstrate=_demonstrate
    )


def _demonstrate(task: Task, rng: random.Random) -> Iterator[Move]:
    if not task.answers:
        raise UsageError(f"{task.source} has no answers to demonstrate.")
    yield Move(answer=task.answers[0])
