"""Writes the tasks about parcels, and demonstrations for a warm start: python make_data.py FOLDER.

The demonstrations are flawed on purpose. Half of the summaries and of the plans miss the question.
"""

import json
import random
import sys
from pathlib import Path

import reasoning_gym
from agent import LOOK_UP, SUMMARISE, SYSTEM

# For each topic: its question, its sentence, and its values.
TOPICS = {
    "colour": (
        "What colour is parcel {}?",
        "It is {}.",
        "red blue green black white pink grey brown",
    ),
    "content": (
        "What does parcel {} hold?",
        "It holds a {}.",
        "lamp book coat cup hat key map pen",
    ),
    "city": (
        "Where does parcel {} go?",
        "It goes to {}.",
        "Rome Paris Oslo Cairo Lima Delhi Tokyo",
    ),
}


def make_task(rng, numbers):
    facts, pages = {}, {}
    for number in map(str, rng.sample(numbers, 2)):
        facts[number] = {topic: rng.choice(x[2].split()) for topic, x in TOPICS.items()}
        sentences = [TOPICS[topic][1].format(value) for topic, value in facts[number].items()]
        pages[number] = f"Parcel {number}. {' '.join(sentences)}"
    number, topic = rng.choice(list(facts)), rng.choice(list(TOPICS))
    task = {"question": TOPICS[topic][0].format(number), "answer": facts[number][topic]}
    return task | {"pages": pages}, number, topic, facts


def chat(*messages, **more):
    """Plain texts are the user's and the assistant's in turn."""
    first, *texts = messages
    turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    return {"messages": [first, *turns], **more}


def demonstrations(rng, numbers):
    task, number, topic, facts = make_task(rng, numbers)
    question, page, value = task["question"], task["pages"][number], task["answer"]
    is_flawed = rng.random() < 0.5
    summary = "Parcel found." if is_flawed else TOPICS[topic][1].format(value)
    plan = "size" if is_flawed else topic
    answer = "unknown" if is_flawed else value
    reports = {each: f"{each}: {facts[each].get(plan, 'unknown')}" for each in facts}

    arguments = json.dumps({"number": int(number)})
    call = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": arguments}}
    messages = [
        SYSTEM,
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": page},
        SUMMARISE,
        {"role": "assistant", "content": summary},
    ]
    yield {"messages": messages, "tools": [LOOK_UP]}
    yield chat(SYSTEM, f"{summary}\n{question}", answer)
    planner, worker = ({"role": "system", "content": text} for text in ("Plan.", "Report."))
    yield chat(planner, question, plan, "\n".join(reports.values()), answer)
    yield chat(worker, f"{page}\nTopic: {plan}", reports[number])


def reversals(rng):
    """Tasks of reasoning-gym, with seeds of their own. Half of the replies reverse nothing."""
    settings = {"min_words": 2, "max_words": 2, "size": 120, "seed": 2**40}
    for task in reasoning_gym.create_dataset("word_sequence_reversal", **settings):
        words = task["answer"].split(", ")
        reply = ", ".join(words[::-1] if rng.random() < 0.5 else words)
        yield chat(SYSTEM, task["question"].strip(), reply)


def main(folder):
    rng = random.Random(0)
    seen, held_out = range(10, 70), range(70, 100)
    files = {
        "train": [make_task(rng, seen)[0] for _ in range(500)],
        "test": [make_task(rng, held_out)[0] for _ in range(96)],
        "demonstrations": [each for _ in range(60) for each in demonstrations(rng, seen)],
    }
    files["demonstrations_for_mix"] = files["demonstrations"] + list(reversals(rng))
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
