"""RISE (cmu-mind/RISE) on `sums`, from a model that mostly repeats a wrong answer when asked again.

A wrong answer gets a request to retry, and the retry is the best of 16 of the model's own. Each
attempt becomes a row, which is trained on its last turn with the weight exp(reward / 0.4). Without
the mechanism there are no retries.
"""

import dataclasses
import math

from harness import episodes, evaluate, in_turn, main, replied, warm_start_on
from toys import rough_answer, sum_task

import agentrl_jax as arl
from agentrl_jax.envs import Environment, Role

RETRY = "no"
SUMS = Environment(generate=sum_task, system_prompt="", answer_format="plain")


def rows_of(attempts, rewards, criteria="all", temperature=0.4):
    """Each kept attempt with those before it, and its weight. A reward of 1 is a success."""
    turns, earned, rows = [], [], []
    for attempt, reward in zip(map(str.strip, attempts), rewards, strict=True):
        if not attempt or attempt in turns:
            continue
        is_kept = {
            "all": True,
            "success": reward == 1,
            "better": not earned or reward > earned[-1],
            "best": not earned or reward >= max(earned),
        }[criteria]
        turns.append(attempt)
        earned.append(reward)
        if is_kept:
            rows.append({"turns": list(turns), "weight": math.exp(reward / temperature)})
        if reward == 1:
            break
    return rows


def conversation(question, attempts):
    return in_turn(question, *(text for attempt in attempts for text in (attempt, RETRY)))[:-1]


def gather(model, seed, retries):
    tasks = arl.load_tasks(SUMS, seed=seed).batch(1, size=256)
    tried = [[first] for (first,) in episodes(model, SUMS, tasks, seed=seed)]
    failed = [number for number, (first,) in enumerate(tried) if not first["label"] and retries]
    again = []
    for number in failed:
        history = tuple(in_turn(tasks[number].question, replied(tried[number][0])))
        again.append(dataclasses.replace(tasks[number], question=RETRY, history=history))
    samples = [x for (x,) in episodes(model, SUMS, again, samples=16, seed=seed)] if again else []
    for place, number in enumerate(failed):
        own = [sample for sample in samples if sample["task"] == place]
        tried[number].append(max(own, key=lambda sample: sample["reward"]))

    records = []
    for task, attempts in zip(tasks, tried, strict=True):
        for row in rows_of(map(replied, attempts), [float(x["label"]) for x in attempts]):
            *prompt, last = conversation(task.question, row["turns"])
            records.append({"prompt": prompt, "completion": [last], "weight": row["weight"]})
    return records


def three_tries(task, team):
    said = team.ask("solver", task.question)
    answers = [said.text]
    while answers[-1] not in task.answers and len(answers) < 3:
        said = team.ask("solver", RETRY, after=said)
        answers.append(said.text)
    return {
        "reward": float(answers[-1] in task.answers),
        "first": float(answers[0] in task.answers),
        "retries": len(answers) - 1,
        "repeats": len(answers) - len(set(answers)),
    }


def converse(rng):
    task = sum_task(rng.random())
    texts = [task.question, rough_answer(task, rng)]
    while texts[-1] not in task.answers and len(texts) < 6:
        texts += [RETRY, texts[-1] if rng.random() < 0.85 else rough_answer(task, rng)]
    return texts


def measure(trial):
    first = warm_start_on("stubborn", converse, steps=300)
    (only,) = trial.in_rounds(
        first,
        lambda model, seed: gather(model, seed, retries=trial.is_on),
        rounds=1,
        epochs=3,
        objective="weighted",
    )
    env = Environment(program=three_tries, roles={"solver": Role(max_tokens=2)}, generate=sum_task)
    before, after = evaluate(first, env), evaluate(only["model"], env)
    return {
        "first_gain": after["reward_first"] - before["reward_first"],
        "gain_within_three": after["reward"] - before["reward"],
        "repeats_before": before["reward_repeats"] / before["reward_retries"],
        "repeats": after["reward_repeats"] / max(after["reward_retries"], 1e-9),
    }


def passes(first_gain, gain_within_three, repeats_before, repeats):
    return gain_within_three > first_gain and repeats < repeats_before / 2


if __name__ == "__main__":
    main(measure, passes)
