"""Problems that math-verify checks, solved with a Python tool or without."""

import random
import re
from collections.abc import Awaitable, Callable, Iterator
from importlib import resources
from importlib.util import find_spec

from agentrl_jax.base.arguments import wrong_type
from agentrl_jax.base.errors import import_extra
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.matching import same_answer
from agentrl_jax.tools.sandbox import Sandbox, SandboxOptions
from agentrl_jax.tools.sandbox_server import SandboxServer

_SECONDS_TO_VERIFY = 5
_CALCULATION = re.compile(r"<<([^=>]+)=[^>]*>>")  # As GSM8K's solutions mark them.
_WORDS = re.compile(r"(?=.*[^\W\d]{4})[\w\s.,'-]+|[Yy]es|[Nn]o")
_MARKED_CALCULATION = re.compile(r"<<[^>]*>>")


def math(options: SandboxOptions, *, python: bool = True) -> Environment:
    """Without `python` the policy has no tool, and so answers in one turn."""
    if not isinstance(python, bool):
        raise wrong_type("python", "true or false", python)
    if not find_spec("math_verify"):  # Only the sandbox imports it.
        import_extra("math_verify", "math", "`env=math`")
    sandbox = Sandbox(options)
    verifier = Verifier(sandbox)
    if not python:
        return Environment(same_answer=verifier, demonstrate=_demonstrate_by_hand)
    return Environment(tools=[_python(sandbox)], same_answer=verifier, demonstrate=_demonstrate)


def _python(sandbox: Sandbox) -> Callable[[str], Awaitable[str]]:
    async def python(code: str) -> str:
        """Runs Python and shows what it prints. Nothing is kept between calls."""
        return await sandbox.run(code)

    return python


class Verifier:
    """math-verify in the sandbox: it evaluates a model's text, and only a kill stops 9^9^9^9."""

    def __init__(self, sandbox: Sandbox):
        program = (resources.files(__package__) / "math_verifier.py").read_text("utf-8")
        self._server = SandboxServer(sandbox, program, "math-verify")

    async def __call__(self, answer: str, gold: str) -> bool:
        if answer.strip() == gold:
            return True
        if _WORDS.fullmatch(gold):  # As a product of symbols, "east" would equal "seat".
            return same_answer(answer, gold)
        return await self._server.ask(answer, gold, _SECONDS_TO_VERIFY) is True


def _demonstrate(task: Task, rng: random.Random) -> Iterator[Move]:
    """A call for each calculation that the task's solution marks, then the answer."""
    for line in str(task.columns.get("answer", "")).split("\n"):
        calculation = _CALCULATION.search(line)
        if calculation:
            thought = line[: calculation.start()].strip(" =$")
            yield Move("python", {"code": f"print({calculation[1]})"}, thought=thought)
    yield Move(thought="That settles it.", answer=task.answers[0])


def _demonstrate_by_hand(task: Task, rng: random.Random) -> Iterator[Move]:
    """The task's worked solution as the reasoning, then the answer."""
    written = str(task.columns.get("solution") or task.columns.get("answer", ""))
    steps, _, _ = written.partition("####")
    yield Move(thought=_MARKED_CALCULATION.sub("", steps).strip(), answer=task.answers[0])
