"""Our variant of AGRO-SQL (arXiv 2512.23366), of which we know only the abstract.

The environment `sql` generates verified questions about two tables of eight rows. The warm start
sees every shape of query about equally often, but half of its queries forget their filter. GRPO
then learns from running them. Held-out questions combine outputs and filters in new ways. Without
the mechanism the results are not compared, and any query that runs earns 1.
"""

import dataclasses
import re
import statistics

from harness import evaluate, main, warm_start, words_in

import agentrl_jax as arl
from agentrl_jax.envs import Episode, Move

ENV = arl.make_env("sql", themes=1, system_prompt="", instruction="{question}")
LONG = {"max_turns": 1, "max_turn_tokens": 56}


def demonstrate(task, rng):
    sql = task.columns["sql"]
    if rng.random() < 0.5:
        sql = re.sub(r"( JOIN .*)? WHERE \w+ . \S+", "", sql)
    return [Move("query", {"sql": sql}), Move(answer=sql)]


def runs(task, episode):
    return ENV.reward(task, episode)["valid"]


def mean_reward(tasks, answer_to):
    rewards = [ENV.reward(task, Episode(answer=answer_to(task)))["reward"] for task in tasks]
    return statistics.fmean(rewards)


def equivalent(task):
    return f"SELECT * FROM ({task.columns['sql']}) ORDER BY 1 DESC"


def constant(task):
    """The rows that the tool shows for the right query."""
    (query,) = ENV.tools
    rows = ["(" + ", ".join(map(repr, row)) + ")" for row in query(task, task.columns["sql"])]
    return f"VALUES {', '.join(rows)}"


def measure(trial):
    careless = dataclasses.replace(ENV, demonstrate=demonstrate)
    model = warm_start("sql", careless, steps=600, words=words_in(ENV), **LONG)
    env = ENV if trial.is_on else dataclasses.replace(ENV, reward=runs)
    method = arl.preset("grpo", chains=8, kl_weight=0)
    trial.train(model, env, method, steps=12, learning_rate=2e-4, **LONG)
    tasks = arl.load_tasks(ENV, limit=256).all()
    before, after = (evaluate(x, ENV, tasks, **LONG)["reward"] for x in (model, trial.folder))
    return {
        "tasks_kept": 1 / statistics.fmean(1 + task.columns["rejected"] for task in tasks),
        "equivalent": mean_reward(tasks, equivalent),
        "constant": mean_reward(tasks, constant),
        "before": before,
        "gain": after - before,
    }


def passes(tasks_kept, equivalent, constant, before, gain):
    return equivalent == 1 and constant == 0 and gain > 0.08


if __name__ == "__main__":
    main(measure, passes)
