"""SLEA-RL (kingofspace0wzz/slea-rl) on `doors`: GiGPO, with stored experience in each turn.

After a step, the best successes yield strategies and the worst failures yield warnings. Filing an
entry under the observation that it came from, and comparing with every one, are our choices. We
keep one level of entries, and not three. Without the mechanism, nothing is ever stored.
"""

import dataclasses

from harness import Watch, evaluate, main, mean_of, with_stages
from toys import action_of, doors
from warm_starts import novice

import agentrl_jax as arl

STRATEGIES, WARNINGS = arl.TextStore(capacity=100), arl.TextStore(capacity=50)
SAME_CLUSTER = 0.85


def advice(task, observation):
    """Two strategies, of the observation's cluster or else the best, and one of its warnings."""
    if "experience" not in task.columns:
        return ""
    strategies, warnings = (task.columns["experience"][x] for x in ("strategies", "warnings"))
    shown = STRATEGIES.nearest(strategies, observation, 2, SAME_CLUSTER)
    shown = shown or STRATEGIES.entries(strategies)[:2]
    shown += WARNINGS.nearest(warnings, observation, 1, SAME_CLUSTER)
    return " ".join(entry["text"] for entry in shown)


def with_experience(task, experience):
    return dataclasses.replace(task, columns={**task.columns, "experience": experience})


def turns_of(episode):
    """Each turn's advice, observation and action."""
    views = [*episode.texts("user"), *episode.texts("tool")]
    for view, turn in zip(views, episode.texts("assistant"), strict=False):
        *advised, observation = view.removeprefix("?").split()
        yield " ".join(advised), observation, action_of(turn)


@dataclasses.dataclass(frozen=True)
class Experience(arl.Stage):
    """Advice is shown after `warm_up` steps, once the stores have `least_entries` together."""

    episodes: int = 5
    warm_up: int = 5
    least_entries: int = 10

    def init(self):
        return {"strategies": STRATEGIES.init(), "warnings": WARNINGS.init()}

    def around_growing(self, grow, state, context):
        size = len(STRATEGIES.entries(state["strategies"]) + WARNINGS.entries(state["warnings"]))
        if context.step <= self.warm_up or size < self.least_entries:
            return grow

        def grow_advised(tasks=None, **limits):
            return grow([with_experience(x, state) for x in tasks or context.draw()], **limits)

        return grow_advised

    def apply(self, batch, state, context):
        played = [(x.tree.reward[y], x.episodes[y]) for x in batch for y in x.tree.leaves]
        played.sort(key=lambda pair: -pair[0])
        strategies, warnings = state["strategies"], state["warnings"]
        for reward, episode in [x for x in played if x[0] >= 0.5][: self.episodes]:
            for _, observation, action in turns_of(episode):
                strategies = STRATEGIES.add(
                    strategies, observation + action, reward, key=observation
                )
        for reward, episode in [x for x in reversed(played) if x[0] < 0.5][: self.episodes]:
            *_, (_, observation, action) = turns_of(episode)
            if action:
                warnings = WARNINGS.add(warnings, f"no{action}", 1 - reward, key=observation)
        return batch, {"strategies": strategies, "warnings": warnings}


def variety(batch):
    """Of the episodes with several turns, the share in which their advice differs."""
    advised = [[x for x, _, _ in turns_of(y)] for z in batch for y in z.episodes.values()]
    differs = [len(set(texts)) > 1 for texts in advised if len(texts) > 1]
    return {"varied": sum(differs) / len(differs)} if differs else {}


def measure(trial):
    env, stage = doors(beside=advice), Experience(episodes=5 if trial.is_on else 0)
    method = with_stages(arl.preset("gigpo", divide_by_std=False), stage, Watch(variety))
    records = trial.train(novice(), env, method, steps=8, max_turns=8, learning_rate=1e-4)
    stores = trial.stores()
    experience = {
        "strategies": STRATEGIES.with_entries(stores["experience.strategies"]),
        "warnings": WARNINGS.with_entries(stores["experience.warnings"]),
    }
    advised = [with_experience(task, experience) for task in arl.load_tasks(env, limit=256)]
    return {
        "advice_varies": mean_of(records[-3:], "varied"),
        "success": evaluate(trial.folder, env, advised, max_turns=8)["em"],
        "with_empty_store": evaluate(trial.folder, env, max_turns=8)["em"],
    }


def passes(advice_varies, success, with_empty_store):
    return advice_varies > 0.5 and success > with_empty_store + 0.2


if __name__ == "__main__":
    main(measure, passes)
