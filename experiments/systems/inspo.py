"""INSPO (arXiv 2512.01945), from digests of the paper, on `doors`. All its constants are ours.

Each task draws an instruction from a pool, by softmax(w/τ), where w is an instruction's recent mean
reward. The pool is halved every five steps. Every fifteen, a proposer reads recent episodes, mostly
failures, and the best of its proposals join. Without the mechanism, draws are even and none leaves.
"""

import collections
import dataclasses
import random
import statistics
import zlib

import numpy as np
from harness import evaluate, main, mean_of, with_stages
from toys import COLOURS, DOORS, doors, notes_on
from warm_starts import novice

import agentrl_jax as arl

POOL = arl.TextStore(capacity=7, same_above=0.999)
SIGNS = COLOURS[:3]
HELPFUL = notes_on(SIGNS)


def instructed(task, instruction):
    columns = {**task.columns, "instruction": instruction}
    return dataclasses.replace(task, question=instruction + task.question, columns=columns)


@dataclasses.dataclass(frozen=True)
class Instructions(arl.Stage):
    """`validation` must not be the test set. The best instruction is the store's first entry."""

    first: list
    proposer: arl.Expert
    validation: list
    temperature: float = 0.2
    memory: int = 5
    prune_every: int = 5
    refill_every: int = 15

    def init(self):
        pool = POOL.init()
        for text in self.first:
            pool = POOL.add(pool, text, 0, rewards=[])
        return {"pool": pool, "episodes": []}

    def around_growing(self, grow, state, context):
        entries = POOL.entries(state["pool"])
        odds = np.exp([(x["score"] - entries[0]["score"]) / self.temperature for x in entries])

        def grow_instructed(tasks=None, **limits):
            tasks = tasks or context.draw()
            drawn = context.rng.choice(len(entries), len(tasks), p=odds / odds.sum())
            return grow(list(map(instructed, tasks, [entries[i]["text"] for i in drawn])), **limits)

        return grow_instructed

    def apply(self, batch, state, context):
        rewards, entries = _rewards_by_instruction(batch), POOL.entries(state["pool"])
        for entry in entries:
            if entry["text"] in rewards:
                entry["rewards"] = [*entry["rewards"], rewards[entry["text"]]][-self.memory :]
                entry["score"] = statistics.fmean(entry["rewards"])
        pool = POOL.with_entries(entries)
        if context.step % self.prune_every == 0:
            pool = POOL.with_entries(POOL.entries(pool)[: max(len(entries) // 2, 1)])
        episodes = [*state["episodes"], *_some_episodes(batch)][-16:]
        if context.step % self.refill_every == 0:
            batch, pool = self._refilled(batch, pool, episodes, context)
        planted = np.mean([x.task.columns["instruction"] == HELPFUL for x in batch])
        return batch.with_metrics(planted=planted), {"pool": pool, "episodes": episodes}

    def _refilled(self, batch, pool, episodes, context):
        entries = POOL.entries(pool)
        request = "\n".join(["Improve this instruction.", entries[0]["text"], *episodes])
        count = POOL.capacity - len(entries)
        replies = self.proposer.ask_all([f"{request}\nProposal {i}:" for i in range(count + 2)])
        scores, starts = {}, [[arl.Start()]] * len(self.validation)
        for text in dict.fromkeys(filter(None, replies)):
            tasks = [instructed(task, text) for task in self.validation]
            scores |= _rewards_by_instruction(context.grow(tasks, starts=starts))
        for text in sorted(scores, key=scores.get, reverse=True)[:count]:
            pool = POOL.add(pool, text, scores[text], rewards=[scores[text]])
        return batch.with_metrics(proposer_failures=replies.count(None)), pool


def _rewards_by_instruction(batch):
    rewards = collections.defaultdict(list)
    for rollout in batch:
        rewards[rollout.task.columns["instruction"]] += [x.reward for x in rollout.scores.values()]
    return {text: statistics.fmean(own) for text, own in rewards.items() if own}


def _some_episodes(batch):
    """Three failures and a success, as text."""
    played = [(x.tree.reward[y] > 0, x.episodes[y]) for x in batch for y in x.tree.leaves]
    chosen = [x for won, x in played if not won][:3] + [x for won, x in played if won][:1]
    return [" ".join(message["content"] for message in x.messages) for x in chosen]


def random_notes(seed):
    rng = random.Random(seed)
    return notes_on(rng.sample(COLOURS, 3), {colour: rng.choice(DOORS) for colour in COLOURS})


def propose(messages):
    return random_notes(zlib.crc32(messages[-1]["content"].encode()))


def measure(trial):
    env, first = doors(2, colours=SIGNS), [random_notes(f"{trial.seed}/{i}") for i in range(6)]
    validation = arl.load_tasks(env, limit=32, eval_set="validation").all()
    even = {"temperature": 1e9, "prune_every": 10**9, "refill_every": 10**9}
    stage = Instructions(
        [*first, HELPFUL], arl.Expert(propose), validation, **({} if trial.is_on else even)
    )
    method = with_stages(arl.preset("grpo", chains=8, kl_weight=0), stage)
    records = trial.train(novice(), env, method, steps=18, max_turns=8, learning_rate=1e-5)
    best = trial.stores()["instructions.pool"][0]["text"]
    tasks = [instructed(task, best) for task in arl.load_tasks(env, limit=256)]
    return {
        "draws_of_the_planted": mean_of(records[-3:], "planted"),
        "success_with_the_best": evaluate(trial.folder, env, tasks, max_turns=8)["em"],
    }


def passes(draws_of_the_planted, success_with_the_best):
    return draws_of_the_planted > 0.7 and success_with_the_best > 0.3


if __name__ == "__main__":
    main(measure, passes)
