"""The sampler, which grows a batch of trees for training."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.playing import EnvProgram
from agentrl_jax.agents.program import Mode, Program
from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.arguments import whole_number
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import build, names_of, refuse_unknown
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, is_hosted, leaves_of, refuse_side_effects
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.rollout import arguments
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.rollout.engine import Engine
from agentrl_jax.rollout.failures import without_failures
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.metrics import rollout_metrics
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.policies import Weights
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.rollout.starts import Start, as_starts
from agentrl_jax.rollout.together import grow_together

_log = logging.getLogger(__name__)
_MOST_OVERLONG_IN_A_ROW = 1000


class Sampler:
    """Grows one tree of episodes for each task.

    Args:
      model: from `load_model`.
      env: an `Environment`, or a `Program`.
      growth: the shape of the trees, such as a method's `growth`. Its `defaults` stand for a
        `max_turns` or `temperature` that is not given, and may make each turn rebuild its context.
      limits: a dictionary with any of `max_turns`, `max_prompt_tokens`, `max_response_tokens`,
        `max_turn_tokens` and `max_observation_tokens`.
      sampling: a dictionary with any of `temperature`, `top_k` and `top_p`.
      frozen: for a program with several roles, weights by role. Those roles sample with them in
        place of the policy's, and their turns are not trained. They have the model's shapes.
      **options: `decode_slots`, `kv_tokens`, `tool_timeout`, `tool_workers`, `deterministic` and
        `chat_template_args`.

    Attributes:
      program: plays each path.
      growth: sized for the program.
      sampling, options: the settings in use.
      frozen: by role, on the devices.
    """

    def __init__(
        self,
        model: Model,
        env: Environment | Program,
        growth: Growth,
        *,
        limits: Mapping[str, Any] | Limits | None = None,
        sampling: Mapping[str, Any] | Sampling | None = None,
        frozen: Mapping[str, Params] | None = None,
        **options: Any,
    ):
        arguments.check_model(model)
        arguments.check_growth(growth)
        _refuse_misplaced(options)
        refuse_unknown(options, {*names_of(EngineOptions), "chat_template_args"}, "Sampler")
        self.model = model
        self.options = build(EngineOptions, options)
        self.sampling = arguments.as_group(Sampling, sampling, "sampling", growth.defaults)
        if self.sampling.is_greedy:
            raise UsageError("`temperature=0` makes all paths equal. Training needs more than 0.")
        self.program = arguments.as_program(
            model, env, limits, options.get("chat_template_args"), growth.defaults
        )
        self.growth = growth.sized(self.program.depth)
        if isinstance(self.program, EnvProgram):
            _check_allows(self.program.env, self.growth)
        self.frozen = arguments.as_frozen(frozen, model, self.program)
        self._engine: Engine | None = None
        self._reserved_trees = 0
        self._other_bytes = 0
        self._overlong_in_a_row = 0

    def __repr__(self) -> str:
        return f"Sampler({self.model!r}, up to {self.growth.paths} paths per tree)"

    @property
    def engine(self) -> Engine:
        """The engine for the most trees asked for so far."""
        if self._engine is None:
            self.reserve(1)
        assert self._engine is not None
        return self._engine

    def fits(self, task: Task) -> bool:
        """Whether the task's prompt is within the limit, not counting a world's observation."""
        return self.program.fits(task)

    def reserve(self, trees: int, other_bytes: int = 0) -> None:
        """Sizes the KV pool now, for batches of `trees` beside `other_bytes` on each device."""
        self._engine = Engine(
            self.model,
            self.program,
            self.growth,
            self.sampling,
            self.options,
            most_trees=trees,
            reserved_bytes=other_bytes,
            frozen=self.frozen,
        )
        self._reserved_trees = trees
        self._other_bytes = other_bytes

    def grow(
        self,
        weights: Weights,
        tasks: Sequence[Task],
        key: Any,
        *,
        version: int = 0,
        max_turns: int | None = None,
        cut_after: int | None = None,
        starts: Sequence[Sequence[Start]] | None = None,
    ) -> Batch:
        """Grows and scores the trees. With several hosts, all call it and all get the whole batch.

        Args:
          weights: the policy's, on the devices or not.
          tasks: one per tree. One whose prompt is over the limit is counted and left out.
          key: a JAX key. A tree's random numbers depend only on it and on the task's index.
          version: recorded in each turn, such as the number of steps trained so far.
          max_turns: for this batch, a lower limit on the turns that may call tools.
          cut_after: if set, a path is cut, and not scored, after so many turns.
          starts: for each task, a list of `Start`s. Its tree then has one path for each of them,
            and does not branch. A list may be as long as the growth's own trees have paths.

        Returns:
          The trees in the order of their tasks, without the paths in which a tool, a world or
          the reward failed. The metric "failed_episodes" counts those.
        """
        arguments.check_policies(weights, self.model.config, self.program)
        tasks = arguments.as_task_list(tasks)
        key = arguments.as_raw_key(key)
        version = whole_number(version, "version", low=0)
        mode, cut_after = self._checked_limits(max_turns, cut_after)
        starts = () if starts is None else self._checked_starts(starts, len(tasks))
        if len(tasks) > self._reserved_trees:
            self.reserve(len(tasks), self._other_bytes)
        weights = self.model.replicas.share(weights)
        grown, counts = grow_together(
            self.engine,
            weights,
            tasks,
            key,
            mode,
            version=version,
            cut_after=cut_after,
            starts=starts,
        )
        return self._as_batch(grown, counts)

    def _checked_starts(self, starts: Any, tasks: int) -> list[list[Start]]:
        starts = as_starts(starts, tasks, self.growth.paths, self.model.config.vocab_size)
        replies = [reply for of_tree in starts for start in of_tree for reply in start.replies]
        are_tokens = all(isinstance(reply, list | tuple | None) for reply in replies)
        if not are_tokens and not isinstance(self.program, Rules):
            raise UsageError("In an agent, a program or a mix, a Start's replies are token ids.")
        return starts

    def _checked_limits(
        self, max_turns: int | None = None, cut_after: int | None = None
    ) -> tuple[Mode, int | None]:
        if max_turns is not None:
            max_turns = whole_number(max_turns, "max_turns", low=1)
            most = self.program.depth - 1
            if max_turns > most:
                raise UsageError(f"`max_turns={max_turns}` is over the sampler's limit, {most}.")
        if cut_after is not None:
            cut_after = whole_number(cut_after, "cut_after", low=1)
        return Mode(training=True, max_turns=max_turns), cut_after

    def _as_batch(self, grown: Sequence[Rollout], counts: collections.Counter[str]) -> Batch:
        self._refuse_endless_overlong(grown)
        rollouts = tuple(self._for_training(rollout) for rollout in grown if rollout.episodes)
        counts["overlong_prompts"] += len(grown) - len(rollouts)
        return Batch(
            rollouts=rollouts,
            metrics=rollout_metrics(rollouts, counts),
            counts=counts,
            temperature=self.sampling.temperature,
            response_limit=self.program.longest_response,
            capacity=len(grown),
            truncation=self.sampling.truncation,
        )

    def _for_training(self, rollout: Rollout) -> Rollout:
        tokenizer = self.program.tokenizer
        decode = functools.partial(tokenizer.decode, special=True) if tokenizer else None
        return dataclasses.replace(rollout, tree=without_failures(rollout), decode=decode)

    def _refuse_endless_overlong(self, rollouts: Sequence[Rollout]) -> None:
        for rollout in rollouts:
            self._overlong_in_a_row = 0 if rollout.episodes else self._overlong_in_a_row + 1
            if self._overlong_in_a_row >= _MOST_OVERLONG_IN_A_ROW:
                raise UsageError(
                    f"{_MOST_OVERLONG_IN_A_ROW} tasks in a row are too long. Prompts may have "
                    f"{self.program.longest_prompt} tokens; see `max_prompt_tokens`."
                )


def _refuse_misplaced(options: Mapping[str, Any]) -> None:
    for argument, group in (("limits", Limits), ("sampling", Sampling)):
        for name in options:
            if name in names_of(group):
                raise UsageError(f"Pass `{name}` to Sampler as {argument}={{{name!r}: ...}}.")


def _check_allows(env: Environment, growth: Growth) -> None:
    if growth.rounds:
        refuse_side_effects(env)
    if growth.rounds and not growth.retries and any(map(is_hosted, leaves_of(env))):
        _log.warning(
            "A branch runs the agent again, so its tools run again too. If they must not, pass "
            "`agent_replay=false` and a chain method, such as `method=grpo`."
        )
    if growth.rounds and growth.retries and env.feedback is None:
        raise UsageError("This method retries, so it needs an environment with `feedback`.")
