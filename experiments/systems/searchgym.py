"""SearchGym (arXiv 2601.14615) on the environment `searchgym`, with wikis of 60 entities.

Questions of one hop come first, and then those of up to three. Rewards are centred per prompt and
scaled over the batch. The held-out questions are about other wikis, and all but the simplest
follow new sequences of relations. Without the mechanism, the model may call no tool.
"""

import dataclasses
import statistics

from harness import evaluate, main, warm_start, with_stages, words_in

import agentrl_jax as arl

ENV = arl.make_env("searchgym", entities=60, wikis=64, results=1, system_prompt="")
TYPES = ["person", "company", "city", "country", "university", "year"]
LONG = {"max_response_tokens": 230}


@dataclasses.dataclass(frozen=True)
class SimpleFirst(arl.Stage):
    steps: int

    def accepts(self, task, state, context):
        return task.columns["hops"] == 1 or context.step > self.steps


def measure(trial):
    model = warm_start("wiki", ENV, steps=900, words=words_in(ENV, 1000) + TYPES, **LONG)
    limits = LONG | {"max_turns": 6 if trial.is_on else 0}
    method = arl.preset("grpo", chains=8, credit="batch", clip_low=0.4, clip_high=0.4, kl_weight=0)
    method = with_stages(method, SimpleFirst(steps=4))
    trial.train(model, ENV, method, steps=8, prompts_per_step=8, learning_rate=2e-4, **limits)

    tasks = arl.load_tasks(ENV, limit=256).all()
    solved = arl.testing.check_environment(ENV, tasks[:32])
    return {
        "tasks_kept": 1 / statistics.fmean(1 + task.columns["rejected"] for task in tasks),
        "solver": statistics.fmean(solved),
        "before": evaluate(model, ENV, tasks, **limits)["reward"],
        "on_new_wikis": evaluate(trial.folder, ENV, tasks, **limits)["reward"],
    }


def passes(tasks_kept, solver, before, on_new_wikis):
    return solver == 1 and on_new_wikis > 0.4


if __name__ == "__main__":
    main(measure, passes)
