"""Plays a user's code against a policy whose replies are written down."""

import dataclasses

from agentrl_jax.agents.hosted.program import Hosted
from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.program import TRAINING, Finish, RunJobs, Sampled
from agentrl_jax.data.tasks import Task
from agentrl_jax.tools.executor import Executor
from tests import toys

TASK = Task("Where?", ("Paris",), "toy", {"country": "France"})


@dataclasses.dataclass
class Played:
    """For each reply, the text that it saw and its request. Then the events, and the end."""

    prompts: list = dataclasses.field(default_factory=list)
    samples: list = dataclasses.field(default_factory=list)
    events: list = dataclasses.field(default_factory=list)
    finish: Finish | None = None


def play(env, *replies, timeout=30, chat=None, **limits):
    """A reply is a text, to which an end token is added, or else the exact tokens."""
    chat = chat or toys.chat()
    program = Hosted(env, chat, Limits(**limits), 32768)
    played, replies = Played(), list(replies)
    texts = [[]]  # Of the root, and of each turn with all that it sees.
    with Executor(workers=2, timeout=timeout) as executor:
        step = program.start(TASK, TRAINING)
        while True:
            played.events += step.events
            texts[-1] = [*texts[-1], *step.tokens]
            if step.opens_turn:
                texts.append([])
            request = step.request
            if isinstance(request, Finish):
                played.finish = request
                return played
            if isinstance(request, RunJobs):
                executor.submit(None, request.jobs)
                ((_, result),) = executor.collect(wait=True)
            else:
                seen = [] if request.context.turn is None else texts[:-1][request.context.turn]
                prompt = [*seen, *request.context.tokens]
                tokens = replies.pop(0)
                if isinstance(tokens, str):
                    tokens = [*chat.encode(tokens), chat.end_of_turn]
                result = Sampled(tokens[: request.budget], len(tokens) <= request.budget)
                texts[-1] = [*prompt, *result.tokens]
                played.prompts.append(prompt)
                played.samples.append(request)
            step = program.resume(step.state, result)


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def prompt(*turns):
    return "<bos>" + "".join(turns) + "<|im_start|>assistant\n"
