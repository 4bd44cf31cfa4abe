"""From what a user's code has returned to the end of its path."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agentrl_jax.agents.hosted.exchange import Refusal, Reply
from agentrl_jax.agents.hosted.history import History
from agentrl_jax.agents.hosted.session import Ending
from agentrl_jax.agents.program import Finish
from agentrl_jax.base.errors import Halt, described
from agentrl_jax.envs import scoring
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.episode import End
from agentrl_jax.text.answer_formats import ANSWER_FORMATS


def limit_reached(history: History, ending: Ending) -> End | None:
    """The limit that has refused the last request, or has cut a reply on which the code failed."""
    answer = history.exchanges[-1].answer if history.exchanges else None
    if isinstance(answer, Refusal):
        return answer.end
    was_cut = answer is not None and answer.finish_reason == "length"
    return End.TURN_LIMIT if was_cut and ending.error else None


def finish(env: Environment, history: History, ending: Ending) -> Finish:
    """Call it in a job, since it calls the environment's reward.

    Code that fails at a limit is scored all the same, with 0 unless there is a reward.
    Otherwise a policy could dodge a low reward by going on for too long.
    """
    limit = limit_reached(history, ending)
    if ending.error and not limit:
        error = f"The agent failed: {ending.error}"
        return Finish(End.TOOL_FAILURE, episode=history.episode, error=error)
    end = limit or End.FINISHED
    replies = history.episode.texts("assistant")
    answer = ANSWER_FORMATS[env.answer_format or "plain"].read(replies[-1]) if replies else None
    episode = dataclasses.replace(history.episode, end=end, answer=answer)
    try:
        value, call_rewards = _split(history, 0.0 if ending.error else ending.value)
        score = scoring.score_answer(env, history.task, episode, "", check_format=False)
        if env.reward:
            score = scoring.with_reward(score, env, history.task, episode)
        elif value is None:
            raise ValueError("the agent gave no reward. Return one, or pass `reward`")
        else:
            score = scoring.with_value(score, value)
    except Halt:
        raise
    except Exception as error:
        return Finish(end, episode=episode, error=f"The scorer failed: {described(error)}")
    if ending.error:
        flaw = f"the agent failed at a limit, with {ending.error}"
        score = dataclasses.replace(score, well_formed=False, flaw=flaw)
    return Finish(end, score, episode, call_rewards=call_rewards)


def _split(history: History, value: Any) -> tuple[Any, dict[int, float]]:
    """Takes the rewards that are keyed by a reply's id out of a dictionary of rewards."""
    ids = {x.answer.id for x in history.exchanges if isinstance(x.answer, Reply)}
    if not isinstance(value, Mapping) or not ids & value.keys():
        return value, {}
    call_rewards = {
        place: scoring.finite(value[id], f"the reward of {id}")
        for id, place in history.places.items()
        if id in value
    }
    return {name: part for name, part in value.items() if name not in ids} or None, call_rewards
