"""Our variant of EAPO with experts (arXiv 2509.23730), which we know from a digest, on `sums`.

A tool puts up to three questions to an expert. At step k a reply comes with the chance 1/k, and in
evaluation never. The limit on turns shrinks too, on a schedule of ours. Without the mechanism, the
reply always comes in training, and the limit stays.
"""

import dataclasses

from harness import evaluate, main, mean_of, warm_start, with_stages
from toys import rough_answer, sum_task

import agentrl_jax as arl
from agentrl_jax.envs import Environment, Move, Task

UNAVAILABLE = "unavailable"


def add(messages):
    terms = messages[-1]["content"].split("+")
    return str(sum(map(int, terms))) if all(x.isdecimal() and len(x) < 9 for x in terms) else "?"


EXPERT = arl.Expert(add)


def ask(task: Task, questions: str) -> str:
    """Asks an expert up to three questions, with semicolons between them."""
    if not task.columns.get("has_expert"):
        return UNAVAILABLE
    return ";".join(EXPERT(question) for question in questions.split(";")[:3])


@dataclasses.dataclass(frozen=True)
class FadingExpert(arl.Stage):
    """The chance of a reply is min(1, sure_steps/step). It is drawn once for each tree.

    After `long_steps`, an episode has one turn. One that spends it on a question earns nothing.
    """

    sure_steps: int = 1
    long_steps: int = 12

    def around_growing(self, grow, state, context):
        def with_chance(task):
            has_expert = bool(context.rng.random() < self.sure_steps / context.step)
            return dataclasses.replace(task, columns={**task.columns, "has_expert": has_expert})

        def grow_with_chances(tasks=None, **limits):
            if context.step > self.long_steps:
                limits["cut_after"] = 1
            return grow([with_chance(task) for task in tasks or context.draw()], **limits)

        return grow_with_chances

    def apply(self, batch, state, context):
        episodes = [episode for rollout in batch for episode in rollout.episodes.values()]
        replies = [reply for episode in episodes for reply in episode.texts("tool")]
        consulting = sum(episode.calls > 0 for episode in episodes) / len(episodes)
        delivered = 1 - replies.count(UNAVAILABLE) / len(replies) if replies else float("nan")
        return batch.with_metrics(consulting=consulting, delivered=delivered), state


def reward(task, episode):
    if episode.answer is None:
        return 0.0
    return 1.0 if episode.answer in task.answers else 0.1


def sums(**columns):
    """Two numbers from 10 to 13. Half of the demonstrations ask. A third of the rest are right."""

    def generate(name):
        return dataclasses.replace(sum_task(name), columns=columns)

    def demonstrate(task, rng):
        (answer,) = task.answers
        if rng.random() < 0.5:
            return [Move("ask", {"questions": task.question[:-1]}), Move(answer=answer)]
        return [Move(answer=rough_answer(task, rng))]

    return Environment(
        tools=[ask],
        reward=reward,
        generate=generate,
        demonstrate=demonstrate,
        system_prompt="",
        answer_format="answer_tag",
    )


def measure(trial):
    model = warm_start("sums", sums(has_expert=True), steps=400)
    method = arl.preset("grpo", chains=8, clip_high=0.28, kl_weight=0)
    method = with_stages(method, FadingExpert() if trial.is_on else FadingExpert(10**9, 10**9))
    records = trial.train(model, sums(), method, steps=24, max_turns=8)
    return {
        "delivered_from_step_5": mean_of(records[4:], "delivered"),
        "consulting": mean_of(records[-4:], "consulting"),
        "unaided": evaluate(trial.folder, sums(), max_turns=8)["em"],
    }


def passes(delivered_from_step_5, consulting, unaided):
    return delivered_from_step_5 < 0.25 and consulting < 0.25 and unaided > 0.5


if __name__ == "__main__":
    main(measure, passes)
