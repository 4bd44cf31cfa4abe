"""A whole task: a tool, a reward, and a demonstration to warm-start a small model."""

from agentrl_jax.envs import Environment, Move


def count(word: str) -> int:
    """Counts the letters of a word."""
    return sum(character.isalpha() for character in word)


def reward(task, episode):
    return {"right": episode.answer in task.answers, "cost": -0.1 * episode.calls}


def demonstrate(task, rng):
    yield Move("count", {"word": task.columns["word"]})
    yield Move(answer=task.answers[0])


def letters():
    return Environment(tools=[count], reward=reward, demonstrate=demonstrate, answer_format="boxed")
