"""The limits of an episode, and the sizes that follow from them."""

import dataclasses
from typing import Any

from agentrl_jax.agents.program import EVALUATION, Mode, Program, Result, Stops, Transition
from agentrl_jax.base.options import Options, option
from agentrl_jax.data.tasks import Task


@dataclasses.dataclass(frozen=True)
class Limits(Options):
    max_prompt_tokens: int = option(
        2000, "Tasks with a longer prompt are counted and left out.", low=1
    )
    max_response_tokens: int = option(
        6192, "The most tokens in a path after its prompt, including the observations.", low=1
    )
    max_turns: int = option(
        6, "The most turns of a path that may call tools. One more turn gives the answer.", low=0
    )
    max_turn_tokens: int | None = option(
        None, "The most tokens that one turn may sample. If unset, there is no such limit.", low=1
    )
    max_observation_tokens: int = option(
        1024, "Longer observations are cut to this length.", low=16
    )

    def sizes(self, model_context: int, *, rebuilds_context: bool = False) -> dict[str, Any]:
        """The sizes of a `Program` that keeps to these limits and to the model's context."""
        context = min(self.max_prompt_tokens + self.max_response_tokens, model_context)
        longest_response = self.max_response_tokens
        if not rebuilds_context:  # Rebuilt prompts count as response, so it can outgrow the model.
            longest_response = min(longest_response, context)
        return {
            "depth": self.max_turns + 1,
            "context": context,
            "longest_prompt": min(self.max_prompt_tokens, context - 1),
            "longest_response": longest_response,
        }


class SizesOnly(Program):
    """Stands in for an environment's rules where memory is planned and nothing is played."""

    def __init__(self, limits: Limits, model_context: int):
        typical_stops = Stops(strings=("</search>",))
        super().__init__(stops=[typical_stops], **limits.sizes(model_context))
        self.limits = limits

    def start(self, task: Task, mode: Mode = EVALUATION) -> Transition:
        raise NotImplementedError("This program has only sizes.")

    def resume(self, state: object, result: Result) -> Transition:
        raise NotImplementedError("This program has only sizes.")
