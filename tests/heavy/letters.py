"""A task that every preset can train on, and a scripted model for it."""

import dataclasses
import zlib

import numpy as np
import tokenizers

from agentrl_jax.envs import Environment, Move, Role, Task
from tests import toys

ABSTENTION = "i dont know"
ANSWERS = ["b", "c", ABSTENTION]
# After each group of words, the words that may follow. The first is for all other words.
SCRIPT = [
    ([], ["<search>", *ANSWERS]),
    (["<search>"], ["x", "y"]),
    (["x", "y"], ["x", "</search>"]),
    (ANSWERS, [toys.END]),
]


def write_model(folder, seed=0, urge_to_search=0.25):
    """It searches some times, and then answers or abstains. The context shifts its odds."""
    config = dataclasses.replace(toys.CONFIG, max_position_embeddings=512)
    folder.mkdir()
    toys.write_text_files(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([ABSTENTION])

    params = toys.random_params(seed, config)
    directions = np.eye(config.hidden_size)
    params["embed_tokens"][:] = directions[0]
    params["lm_head"] *= 0.3
    params["norm"][:] = 1
    for i, (words, followers) in enumerate(SCRIPT):
        params["embed_tokens"][[tokenizer.token_to_id(word) for word in words]] = directions[i]
        params["lm_head"][[tokenizer.token_to_id(word) for word in followers], i] = 4
    params["lm_head"][tokenizer.token_to_id("<search>"), 0] += urge_to_search
    for name in ("o_proj", "down_proj"):
        params["layers"][name] *= 0.03
    toys.write_folder(folder, config, params)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def search(query: str) -> str:
    """Says it twice."""
    return query * 2


def generate(name):
    """Four questions. In the held-out set "easy" every answer is right, and in "hard" none is."""
    question = "q" * (1 + zlib.crc32(name.encode()) % 4)
    if "easy" in name:
        return Task(question, tuple(ANSWERS))
    return Task(question, ("d",) if "hard" in name else ("b",))


def annotate(task, episode):
    return {"score": float("y" in episode.texts("assistant")[-1])}


def expert(messages):
    return "b" if messages[-1]["role"] == "tool" else "<search>y</search>"


ENV = Environment(
    tools=[search],
    answer_format="plain",
    system_prompt="",
    generate=generate,
    demonstrate=lambda task, rng: [Move("search", {"query": "x"}), Move(answer="b")],
    annotate=annotate,
    hint=lambda task: "b",
    feedback=lambda task, episode: "No.",
)


def _two_roles(task, team):
    first, second = team.ask("first", task.question), team.ask("second", task.question)
    return sum(f"{first.text}{second.text}".encode()) % 7


TEAM = Environment(
    program=_two_roles,
    roles={"first": Role(max_tokens=3), "second": Role(max_tokens=3)},
    generate=ENV.generate,
)
