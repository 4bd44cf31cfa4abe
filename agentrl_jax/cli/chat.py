"""`agentrl chat`."""

import dataclasses
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from agentrl_jax.agents.path_state import PathState, Transition
from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.options import Values, build, require
from agentrl_jax.cli import process
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.engine import Engine, EngineOptions, step_key
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.runs.drawing import printable
from agentrl_jax.serving import endpoint
from agentrl_jax.serving.loop import play
from agentrl_jax.tools.executor import Outcome
from agentrl_jax.training import setup as task_flags
from agentrl_jax.training.models import CheckpointOptions, ModelOptions
from agentrl_jax.training.policy import Policy, open_policy

_log = logging.getLogger(__name__)
FLAGS = Flags(
    "chat",
    *(ModelOptions, CheckpointOptions, endpoint.EndpointOptions, *task_flags.GROUPS),
    *(Sampling, EngineOptions),
    temperature=0.0,
    decode_slots=1,
)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    """Each line of standard input is a question, and starts a new episode."""
    values = FLAGS.defaults | task_flags.with_recorded_task(FLAGS.given(arguments))
    if values["endpoint"]:
        process.stay_on_cpu()
    step = build(CheckpointOptions, values).choose(require(values, "model"))
    env = dataclasses.replace((setup := task_flags.Setup(values)).environment(), reward=None)
    policy = open_policy(values["model"], step, with_weights=not values["endpoint"])
    plain = setup.rules(env, policy)
    answer = _player(
        values, policy, rules := _Watched(env, plain.chat, plain.limits, plain.context)
    )
    _log.info("Ask a question%s. Ctrl-D ends.", ", or press Enter for one" * bool(env.generate))
    answers = list[str | None]()
    for number, line in enumerate(_lines()):
        if not line and not env.generate:
            continue
        task = Task(line) if line or not env.generate else env.generate(f"eval/{number}")
        if not rules.fits(task):
            _log.warning("That prompt is over %d tokens.", rules.longest_prompt)
            continue
        episode = answer(task, number)
        outcome = f"reward {sum(episode.turn_rewards):g}" if env.world else repr(episode.answer)
        _show(str(episode.end), outcome)
        answers.append(episode.answer)
    return {"questions": len(answers), "answers": answers}


def _player(values: Values, policy: Policy, rules: Rules) -> Callable[[Task, int], Episode]:
    options = build(EngineOptions, values)
    if server := endpoint.connect(values, rules):
        return lambda task, _: play(rules, server, task, options.tool_timeout).state.episode
    dtype, sampling = build(ModelOptions, values).compute_dtype, build(Sampling, values)
    replicas = MeshReplicas.parse(values["mesh"] or "data=1")
    engine = Engine(policy.config, dtype, replicas, rules, Growth(), sampling, options, 1)
    params = replicas.share(policy.read_params())

    def answer(task: Task, number: int) -> Episode:
        (rollout,), _ = engine.grow(params, [task], step_key(0, number), training=False)
        return next(iter(rollout.episodes.values()))

    return answer


class _Watched(Rules):
    """Prints each message as it is added."""

    def start(self, task: Task, hint: str = "") -> tuple[PathState, list[int]]:
        state, prompt = super().start(task, hint)
        self._shown = len(state.episode.messages) - 1
        return state, prompt

    def after_segment(self, state: PathState, tokens: Sequence[int], stopped: bool) -> Transition:
        return self._showing(super().after_segment(state, tokens, stopped))

    def after_calls(self, state: PathState, outcomes: Sequence[Outcome]) -> Transition:
        return self._showing(super().after_calls(state, outcomes))

    def _showing(self, step: Transition) -> Transition:
        for message in step.state.episode.messages[self._shown :]:
            _show(message["role"], message["content"])
        self._shown = len(step.state.episode.messages)
        return step


def _show(label: str, text: str) -> None:
    labels = itertools.chain([label], itertools.repeat(""))
    for own, line in zip(labels, text.strip().split("\n"), strict=False):
        print(f"{own:>10} | {printable(line)}", flush=True)


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.strip()
