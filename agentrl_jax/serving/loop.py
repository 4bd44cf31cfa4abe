"""One path of a program, with a server in the place of the engine."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agentrl_jax.agents.program import (
    EVALUATION,
    Finish,
    Mode,
    Program,
    Request,
    Result,
    RunJobs,
    Sample,
    Sampled,
)
from agentrl_jax.data.tasks import Task
from agentrl_jax.serving.completions import Segment
from agentrl_jax.tools.executor import Executor

_WORKERS = 16
# From a context, a budget and stop strings, as `Completions` is. It samples for every role.
Server = Callable[[Sequence[int], int, Sequence[str]], Segment]


class Played(NamedTuple):
    """How a path ended, and its program's events, `sampled_tokens` and `retokenized_turns`."""

    finish: Finish
    counts: collections.Counter[str]


def play(
    program: Program, server: Server, task: Task, tool_timeout: float, mode: Mode = EVALUATION
) -> Played:
    """Plays one episode."""
    counts = collections.Counter[str]()
    contexts: list[list[int]] = [[]]  # For the prompt and each turn, its tokens and all it saw.
    transition = program.start(task, mode)
    result: Result
    with Executor(workers=_WORKERS, timeout=tool_timeout) as executor:
        while True:
            counts.update(transition.events)
            contexts[-1] += transition.tokens
            request = transition.request
            if transition.opens_turn:
                contexts.append(_first_context(request, contexts))
            if isinstance(request, Finish):
                return Played(request, counts)
            if isinstance(request, RunJobs):
                executor.submit(None, request.jobs)
                ((_, result),) = executor.collect(wait=True)
            else:
                segment = server(list(contexts[-1]), request.budget, request.stops.strings)
                contexts[-1] += segment.tokens
                counts["sampled_tokens"] += len(segment.tokens)
                if not segment.exact:
                    counts["retokenized_turns"] += 1
                result = Sampled(segment.tokens, segment.stopped)
            transition = program.resume(transition.state, result)


def _first_context(request: Request, earlier: Sequence[list[int]]) -> list[int]:
    """What a turn sees when it opens with `request`."""
    if not isinstance(request, Sample):
        return list(earlier[-1])
    if request.context.turn is None:
        return list(request.context.tokens)
    return [*earlier[request.context.turn], *request.context.tokens]
