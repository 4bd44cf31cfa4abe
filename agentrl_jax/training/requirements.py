"""Whether an environment and a batch give a method what it needs."""

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, refuse_side_effects
from agentrl_jax.methods.method import Method


def check(method: Method, env: Environment, task: Task, prompts: int, limit: int) -> None:
    """`task` is a sample, `prompts` the size of a batch, and `limit` that of a response."""
    signal, rewards, answered = method.signal, method.rewards, task.answers and not env.world
    if method.growth.rounds:
        refuse_side_effects(env)
    for is_wrong, reason in [
        (signal in ("answer_gain", "answer_probability") and not answered, "tasks with answers"),
        (rewards.shaping != "none" and not answered, "tasks with answers, to shape their rewards"),
        (
            rewards.shaping != "none" and env.reward,
            "the built-in reward, which its --shaping replaces",
        ),
        (signal == "hint" and not env.hint, "an environment with a `hint`"),
        (
            method.needs_scores and not (env.annotate or env.world),
            "an environment that scores turns",
        ),
        (method.growth.retries and (env.world or not env.feedback), "`feedback`, and no world"),
        (
            env.context and (signal not in (None, "critic", "teacher") or method.growth.retries),
            "a context that grows, and this one is rebuilt each turn",
        ),
        (
            int(method.edits.keep_fraction * prompts) < 1,
            f"more --prompts_per_step: --keep_fraction={method.edits.keep_fraction} keeps none",
        ),
        (
            rewards.length_buffer >= limit,
            f"a --length_buffer below --max_response_tokens={limit}, not {rewards.length_buffer}",
        ),
    ]:
        if is_wrong:
            raise UsageError(f"This method needs {reason}.")
