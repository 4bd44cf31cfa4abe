"""The program that plays a mix: each task goes to the program of its part."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.program import EVALUATION, Mode, Program, Result, Transition
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.mix import Mix
from agentrl_jax.envs.reward import Score

_SIZES = ("depth", "context", "longest_prompt", "longest_response")


class _State(NamedTuple):
    part: str
    inner: Any


class Mixed(Program):
    """Its sizes are the largest of its parts'. Parts share a role by giving it the same name.

    Attributes:
      limits: the run's, which a part may replace.
      parts: their programs, by name.
    """

    def __init__(self, env: Mix, parts: Mapping[str, Any], limits: Limits):
        self.env = env
        self.limits = limits
        self.chat = next(iter(parts.values())).chat
        self.parts = parts
        programs = list(parts.values())
        speakers: dict[str, tuple] = {}
        for program in programs:
            for role in program.roles:
                speaker = program.policies.get(role), program.frozen_models.get(role)
                if speakers.setdefault(role, speaker) != speaker:
                    raise UsageError(f"Two parts of the mix give the role {role!r} other weights.")
        super().__init__(
            stops=list(dict.fromkeys(stops for program in programs for stops in program.stops)),
            roles=list(speakers),
            tokenizer=programs[0].tokenizer,
            policies={role: x for each in programs for role, x in each.policies.items()},
            frozen_models={role: x for each in programs for role, x in each.frozen_models.items()},
            **{size: max(getattr(program, size) for program in programs) for size in _SIZES},
        )

    def start(self, task: Task, mode: Mode = EVALUATION) -> Transition:
        name, task = self.env.part_of(task)
        program = self.parts[name]
        if mode.max_turns and mode.max_turns >= program.limits.max_turns:
            mode = Mode(training=mode.training)
        return _of_part(name, program.start(task, mode))

    def resume(self, state: _State, result: Result) -> Transition:
        return _of_part(state.part, self.parts[state.part].resume(state.inner, result))

    def fits(self, task: Task) -> bool:
        name, task = self.env.part_of(task)
        return self.parts[name].fits(task)

    def wrong_score(self, task: Task) -> Score:
        name, task = self.env.part_of(task)
        return self.parts[name].wrong_score(task)

    def cut(self, state: _State) -> Transition:
        return _of_part(state.part, self.parts[state.part].cut(state.inner))


def _of_part(name: str, transition: Transition) -> Transition:
    return transition._replace(state=_State(name, transition.state))
