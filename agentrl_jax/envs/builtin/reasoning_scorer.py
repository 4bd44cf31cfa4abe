"""Scores reasoning-gym's answers. It runs in the sandbox, so it imports nothing ours.

Each line of its input is a JSON pair of an answer and a pickle, in hexadecimal. That holds a
dataset's name, its arguments and an entry. It replies with the score.
"""

import json
import os
import pickle
import sys


def _serve() -> None:
    # What the library or an evaluated answer prints must not pass for a reply.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ["MPLCONFIGDIR"] = os.getcwd()
    errors = os.dup(2)
    os.dup2(1, 2)
    try:
        import reasoning_gym
    except BaseException as error:
        os.write(errors, f"It failed.\n{error!r}".encode())
        return
    print("ready", file=replies)

    dataset = None
    for line in sys.stdin:
        answer, about = json.loads(line)
        name, arguments, entry = pickle.loads(bytes.fromhex(about))
        if dataset is None:
            dataset = reasoning_gym.create_dataset(name, **arguments)
        try:
            score = float(dataset.score_answer(answer, entry))
        except BaseException:  # Some scorers raise on text that is no answer.
            score = 0.0
        print(json.dumps(score), file=replies)


if __name__ == "__main__":
    _serve()
