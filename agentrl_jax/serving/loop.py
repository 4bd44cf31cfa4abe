"""One episode, by the rules of training, with any sampler."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agentrl_jax.agents.path_state import PathState
from agentrl_jax.agents.rules import Rules
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.reward import Score
from agentrl_jax.serving.completions import Segment
from agentrl_jax.tools.executor import Executor, Job, Outcome

Sample = Callable[[Sequence[int], int, Sequence[str]], Segment]


class Played(NamedTuple):
    """`counts` has the rules' events, `sampled_tokens` and `retokenized_turns`."""

    state: PathState
    score: Score | None
    counts: collections.Counter[str]


def play(rules: Rules, sample: Sample, task: Task, tool_timeout: float) -> Played:
    (state, context), counts = rules.start(task), collections.Counter[str]()
    with Executor(workers=16, timeout=tool_timeout) as executor:

        def run(jobs: Sequence[Job]) -> list[Outcome]:
            executor.submit(None, jobs)
            return executor.collect(wait=True)[0][1]

        while not state.episode.end:
            stops = rules.dialogue.protocol.stop_strings
            tokens, stopped, exact = sample(context, rules.budget(state), stops)
            step = rules.after_segment(state, tokens, stopped)
            counts.update(step.events, sampled_tokens=len(tokens), retokenized_turns=not exact)
            while step.jobs:
                counts.update((step := rules.after_calls(step.state, run(step.jobs))).events)
            state, context = step.state, [*step.context] or [*context, *tokens, *step.tokens]
        return Played(state, run([rules.scorer(state, training=False)])[0].value, counts)
