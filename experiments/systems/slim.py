"""SLIM (ejhshen/SLIM) on one room of `doors`: GRPO, with a store of skills that is audited.

A task's type is its sign. The store begins with a needed skill for red, and a useless one for
green, whose own is missing. We have no general skills. The learning rate is so low that the rule
stays in the notes. Without the mechanism, there are no audits.
"""

import dataclasses
import random

from harness import evaluate, main, with_stages
from toys import doors, notes_on
from warm_starts import novice

import agentrl_jax as arl
from agentrl_jax.envs import Task

SKILLS = arl.TextStore(capacity=64)
FIRST_SKILLS = [("red", notes_on(["red"])), ("green", notes_on(["plum"]))]
NEW = {"uses": 0, "strikes": 0, "failures": []}
MOST_FAILURES = 32


@dataclasses.dataclass(frozen=True)
class Lifecycle:
    """The authors' settings for ALFWorld. A skill's "score" is its running utility."""

    decay: float = 0.9
    keep: float = 0.03
    retire: float = 0.001
    patience: int = 3
    min_uses: int = 30
    expand_below: float = 0.4
    min_failures: int = 20

    def audited(self, skill, tasks, failures, success_without, best_of_others):
        """Returns the skill, whether it retires, and any failures to write new skills from."""
        success = 1 - len(failures) / tasks
        score = self.decay * skill["score"] + (1 - self.decay) * (success - success_without)
        strikes = skill["strikes"] + 1 if score < self.retire else 0
        failures = [*skill["failures"], *failures][-MOST_FAILURES:]
        skill = skill | {"score": score, "strikes": strikes, "uses": skill["uses"] + tasks}
        retires = strikes >= self.patience and skill["uses"] >= self.min_uses
        is_uncovered = max(score, best_of_others) < self.keep and success < self.expand_below
        if is_uncovered and len(failures) >= self.min_failures and not retires:
            return skill | {"failures": failures[-(self.min_failures // 2) :]}, False, failures
        return skill | {"failures": failures}, retires, []


def skills_for(task, state):
    return SKILLS.nearest(state, task.source, 3, at_least=0.45)


def with_skills(task, state, hidden=None):
    """A hidden skill leaves a filler, so that both sides of an audit draw the same numbers."""
    texts = ["hm" if x["text"] == hidden else x["text"] for x in skills_for(task, state)]
    return dataclasses.replace(task, question=" ".join(texts) + task.question)


@dataclasses.dataclass(frozen=True)
class Skills(arl.Stage):
    """`solved(tasks, context)` is a share of successes. `validation` must not be the test set."""

    solved: object
    validation: list
    writer: arl.Expert
    every: int = 5
    lifecycle: Lifecycle = Lifecycle()

    def init(self):
        state = SKILLS.init()
        for kind, text in FIRST_SKILLS:
            state = SKILLS.add(state, text, 0, key=kind, **NEW)
        return state

    def around_growing(self, grow, state, context):
        def grow_skilled(tasks=None, **limits):
            return grow([with_skills(x, state) for x in tasks or context.draw()], **limits)

        return grow_skilled

    def apply(self, batch, state, context):
        if context.step % self.every:
            return batch, state
        skills = SKILLS.entries(state)
        users = [[x for x in self.validation if y in skills_for(x, state)] for y in skills]
        audited = sorted(range(len(skills)), key=lambda i: -len(users[i]))[:4]
        kept, requests = [], []
        for i, (skill, tasks) in enumerate(zip(skills, users, strict=True)):
            retires, wanted = False, []
            if i in audited and tasks:
                success = self.solved([with_skills(x, state) for x in tasks], context)
                without = self.solved(
                    [with_skills(x, state, skill["text"]) for x in tasks], context
                )
                others = [x["score"] for x in skills if x["key"] == skill["key"] and x is not skill]
                failures = [skill["key"]] * round((1 - success) * len(tasks))
                skill, retires, wanted = self.lifecycle.audited(
                    skill, len(tasks), failures, without, max(others, default=0)
                )
            kept += [] if retires else [skill]
            requests += [(skill["key"], "\n".join(wanted))] if wanted else []
        state = SKILLS.with_entries(kept)
        replies = self.writer.ask_all([failures for _, failures in requests])
        for (kind, _), reply in zip(requests, replies, strict=True):
            for text in (reply or "").splitlines()[:2]:
                state = SKILLS.add(state, text, 0, key=kind, **NEW)
        return batch.with_metrics(writer_failures=replies.count(None)), state


def write_skill(messages):
    return notes_on([messages[-1]["content"].splitlines()[0]])


def generate(name):
    sign = random.Random(name).choice(["red", "green"])
    return Task("?", source=sign, columns={"signs": [sign]})


ENV = dataclasses.replace(doors(), generate=generate)


def solved(tasks, context):
    weights = context.train_state.policy
    return evaluate(novice(), ENV, tasks, weights=weights, seed=context.step, max_turns=8)["em"]


def measure(trial):
    validation = arl.load_tasks(ENV, limit=64, eval_set="validation").all()
    stage = Skills(solved, validation, arl.Expert(write_skill), every=2 if trial.is_on else 10**9)
    method = with_stages(arl.preset("grpo", chains=8, kl_weight=0), stage)
    trial.train(novice(), ENV, method, steps=12, max_turns=8, learning_rate=1e-5)
    skills = trial.stores()["skills"]
    texts = {skill["text"] for skill in skills}
    tasks = [with_skills(x, SKILLS.with_entries(skills)) for x in arl.load_tasks(ENV, limit=256)]
    return {
        "needed_stays": notes_on(["red"]) in texts,
        "useless_retires": notes_on(["plum"]) not in texts,
        "missing_appears": notes_on(["green"]) in texts,
        "success": evaluate(trial.folder, ENV, tasks, max_turns=8)["em"],
    }


def passes(needed_stays, useless_retires, missing_appears, success):
    return min(needed_stays, useless_retires, missing_appears) > 0.5 and success > 0.85


if __name__ == "__main__":
    main(measure, passes)
