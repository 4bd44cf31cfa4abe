"""An agent that knows only the openai SDK. It looks a parcel up, summarises, and then answers.

As a command, it reads a task's JSON on standard input, and prints the reward.
"""

import json
import sys
from types import SimpleNamespace

import openai

SYSTEM = {"role": "system", "content": "Be brief."}
SUMMARISE = {"role": "user", "content": "Summarise what matters."}
NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}}
LOOK_UP = {"name": "look_up", "description": "Describes a parcel.", "parameters": NUMBER}
TOOLS = [{"type": "function", "function": LOOK_UP}]


def look_up(task, arguments):
    return task.columns["pages"].get(str(arguments.get("number")), "There is no such parcel.")


def solve(task, base_url, api_key):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:

        def ask(messages, **more):
            create = client.chat.completions.create
            return (
                create(model="policy", messages=messages, max_tokens=40, **more).choices[0].message
            )

        messages = [SYSTEM, {"role": "user", "content": task.question}]
        reply = ask(messages, tools=TOOLS)
        if not reply.tool_calls:
            return 0.0
        messages.append(reply)
        for call in reply.tool_calls:
            page = look_up(task, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": page})
        summary = ask([*messages, SUMMARISE], tools=TOOLS).content
        answer = ask([SYSTEM, {"role": "user", "content": f"{summary}\n{task.question}"}]).content
    return float(answer in task.answers)


if __name__ == "__main__":
    print(solve(SimpleNamespace(**json.load(sys.stdin)), base_url=None, api_key=None))
