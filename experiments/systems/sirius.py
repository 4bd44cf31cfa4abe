"""SiriuS (zou-group/sirius) on sums with a role for each digit, and a model for each role.

A right episode adds each call to its role's library. After a wrong one, a critic who knows the
answer comments on one role, which tries again, and the later roles run again. That there is one
repair, and that it is stored under the original prompt, are our choices. Without the mechanism
nothing is repaired.
"""

import random

from harness import episodes, evaluate, load, main, warm_start_on

from agentrl_jax.envs import Environment, Role, Task

PLACES = ("ones", "tens")
FEEDBACK = ("higher", "lower")


def critic(said, digit):
    return "higher" if said < digit else "lower"


def sums(models, repairs):
    def add(task, team):
        terms, digits = task.columns["terms"], task.answers[0][::-1]

        def run_from(first, earlier):
            """A role is shown the digits that have been found."""
            replies = list(earlier)
            for place in range(first, len(PLACES)):
                found = "".join(said.text for said in replies)
                replies.append(team.ask(PLACES[place], f"{found};{terms[place]}"))
            return replies

        replies = run_from(0, [])
        wrong = [place for place, said in enumerate(replies) if said.text != digits[place]]
        if wrong and repairs:
            place = wrong[0]
            comment = critic(replies[place].text, digits[place])
            again = team.ask(PLACES[place], comment, after=replies[place])
            replies = run_from(place + 1, [*replies[:place], again])
        return float([said.text for said in replies] == list(digits))

    def generate(name):
        rng = random.Random(name)
        terms = [rng.choices(range(1, 5), k=2) for _ in PLACES]
        answer = "".join(str(sum(pair)) for pair in reversed(terms))
        return Task("?", (answer,), columns={"terms": [f"{a}+{b}" for a, b in terms]})

    roles = {place: Role(max_tokens=2, model=load(models[place])) for place in PLACES}
    return Environment(program=add, roles=roles, generate=generate)


def converse(rng):
    """A first try is right a third of the time. A comment is always heeded."""
    first, second = rng.choices(range(1, 5), k=2)
    digit, said = str(first + second), str(first + second + rng.choice([-1, 0, 1]))
    tried = [f"{rng.choice(['', str(rng.randrange(1, 10))])};{first}+{second}", said]
    return tried if said == digit else [*tried, critic(said, digit), digit]


def measure(trial):
    first = warm_start_on("digits", converse, steps=300)
    stored_prompts = []

    def gather(models, seed):
        libraries = {place: [] for place in PLACES}
        for calls in episodes(first, sums(models, trial.is_on), prompts=96, seed=seed):
            last_calls = {call["speaker"]: call for call in calls if call["label"]}
            for place, call in last_calls.items():
                prompt = call["prompt"][:1]
                libraries[place].append({"prompt": prompt, "completion": call["completion"]})
                stored_prompts.extend(message["content"] for message in prompt)
        return libraries

    models = dict.fromkeys(PLACES, first)
    rounds = trial.in_rounds(models, gather, rounds=3, steps=15, accumulate=True)
    return {
        "first_library": rounds[0]["records"]["ones"],
        "prompts_with_feedback": sum(word in x for word in FEEDBACK for x in stored_prompts),
        "accuracy": evaluate(first, sums(rounds[-1]["model"], repairs=False))["reward"],
    }


def passes(first_library, prompts_with_feedback, accuracy):
    return first_library > 25 and prompts_with_feedback == 0 and accuracy > 0.6


if __name__ == "__main__":
    main(measure, passes)
