"""What the engine plays: a function from a state and a result to the next state and a request.

A program samples nothing and runs no tool. It asks for those, and is resumed with the result. Its
states are immutable, so a tree branches by resuming one state several times.
"""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.base.errors import Halt
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import End, Episode
from agentrl_jax.envs.reward import Score
from agentrl_jax.envs.roles import POLICY as POLICY
from agentrl_jax.text.tokenizer import Tokenizer
from agentrl_jax.tools.executor import Executor, Job, Outcome

OVERLONG = "overlong"  # Why a task was not played: its prompt is over the limit.
WITHDRAWN = "withdrawn"  # Why a branch was taken out of its tree: its past could not be restored.
# The events that have a metric.
EVENTS = (
    "tool_calls",
    "reused_calls",
    "tool_errors",
    "tool_failures",
    "tool_timeouts",
    "invalid_calls",
    "calls_past_limit",
    "observations_cut",
    "new_contexts",
    "refused_requests",
    "replays",
    "diverged_replays",
)
UNSCORED = Score(math.nan, math.nan, math.nan)  # Of an episode that was cut.


@dataclasses.dataclass(frozen=True)
class Mode:
    """How episodes are played.

    Attributes:
      training: whether they are to be trained on. Only then do their turns need `Notes`.
      max_turns: if set, a lower limit on the turns that may call tools.
      keeps_requests: whether an agent's episodes get their `requests`.
    """

    training: bool = False
    max_turns: int | None = None
    keeps_requests: bool = False


EVALUATION = Mode()
TRAINING = Mode(training=True)


class Stops(NamedTuple):
    """Sampling stops after the token that completes one of `strings`, or is one of `tokens`."""

    strings: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()


class Context(NamedTuple):
    """What a turn sees: an earlier turn of its path, with all that this saw, and then `tokens`.

    Attributes:
      turn: an index into the path, in which 0 is the prompt and -1 the turn before. None: no turn.
      tokens: the turn's own prompt. They count towards the length of the response.
    """

    turn: int | None = -1
    tokens: Sequence[int] = ()


CONTINUE = Context()


class Sample(NamedTuple):
    """Asks for up to `budget` tokens. The result is a `Sampled`.

    A turn chooses its role and context before it has any token. A later request in the same turn
    repeats the role, and has `CONTINUE`.

    `stop_strings` need not be among the program's `stops`. The host looks for them, so the devices
    may sample some tokens in vain.
    """

    role: str
    context: Context
    stops: Stops
    budget: int
    stop_strings: tuple[str, ...] = ()


class RunJobs(NamedTuple):
    """Asks for one or more jobs to be run at once. The result is a list of their outcomes."""

    jobs: Sequence[Job]


class Finish(NamedTuple):
    """Ends a path. Before the first turn, it leaves the task out.

    Attributes:
      reason: an `End`, `OVERLONG` or `WITHDRAWN`. The last also ends the tree's branching.
      score: None if the episode could not be scored. Then it is not trained on.
      episode: what is recorded of the path. Its end is set to `reason`.
      error: why there is no score, if there is none.
      call_rewards: for single turns, by their place in the path, in which the first is 1.
    """

    reason: str
    score: Score | None = None
    episode: Episode = Episode()
    error: str = "The program gave no score"
    call_rewards: Mapping[int, float] = {}


class Sampled(NamedTuple):
    """Tokens that ended at a stop or, if not `stopped`, at the budget."""

    tokens: Sequence[int]
    stopped: bool


Request = Sample | RunJobs | Finish
Result = Sampled | Sequence[Outcome]


class Notes(NamedTuple):
    """What a credit function is told of a turn.

    Attributes:
      data: fields of `Turns`, by name.
      annotations: any other numbers.
      next_state: `Turns.state` of the turns that follow it.
    """

    data: Mapping[str, Any]
    annotations: Mapping[str, float]
    next_state: int


class Transition(NamedTuple):
    """A program's next state and request, and what it adds to the current turn before that.

    Attributes:
      state: to resume the program with.
      request: what it waits for.
      tokens: to append to the current turn, untrained. Before the first turn, they are the prompt.
      opens_turn: the current turn, or the prompt, is complete, and `request` belongs to a new turn.
        A branch starts at such a transition.
      notes: on the current turn, once it has ended.
      events: names to count, such as those in `EVENTS`.
    """

    state: Any
    request: Request
    tokens: Sequence[int] = ()
    opens_turn: bool = False
    notes: Notes | None = None
    events: Sequence[str] = ()


class Program(abc.ABC):
    """Decides what happens in an episode. Its sizes fix the shapes of the compiled code.

    Attributes:
      depth: the most turns in one attempt at a task.
      context: the most tokens that a turn can see, its own included.
      longest_prompt: in tokens.
      longest_response: the most tokens in all the turns of a path.
      stops: every `Stops` that it asks for.
      roles: the names of those that take turns. The prompt is read with the first one's weights.
      tokenizer: finds the stop strings, and shows trees as text.
      policies: by role, the name of the policy that it trains, unless that is the main one.
      frozen_models: by role, a model that it samples with, or that model's name.
      chat: the model's, if the program writes its prompts with it.
    """

    chat: Any = None

    def __init__(
        self,
        *,
        depth: int,
        context: int,
        longest_prompt: int,
        longest_response: int,
        stops: Sequence[Stops],
        roles: Sequence[str] = (POLICY,),
        tokenizer: Tokenizer | None = None,
        policies: Mapping[str, str] | None = None,
        frozen_models: Mapping[str, Any] | None = None,
    ):
        self.depth = depth
        self.context = context
        self.longest_prompt = longest_prompt
        self.longest_response = longest_response
        self.stops = tuple(stops)
        self.roles = tuple(roles)
        self.tokenizer = tokenizer
        self.policies = dict(policies or {})
        self.frozen_models = dict(frozen_models or {})

    @property
    def other_policies(self) -> list[str]:
        """The names of the policies that are trained beside the main one."""
        return sorted(set(self.policies.values()))

    @abc.abstractmethod
    def start(self, task: Task, mode: Mode = EVALUATION) -> Transition:
        """Begins a task. All of its paths share what happens until the first turn opens."""

    @abc.abstractmethod
    def resume(self, state: Any, result: Result) -> Transition:
        """Goes on with the result of the request that came with `state`."""

    def fits(self, task: Task) -> bool:
        """False if the task's prompt is over the limit, as far as is known without any job."""
        return True

    def wrong_score(self, task: Task) -> Score:
        """What is reported for an episode that could not be played or scored."""
        return Score(0.0)

    def cut(self, state: Any) -> Transition:
        """Ends a path whose next turn the method does not need."""
        return Transition(state, Finish(End.CUT, UNSCORED))

    def tokens_of(self, state: Any, reply: Any) -> list[int]:
        """A `Start`'s text, move or expert as the segment that `state` waits for. It is a job."""
        raise NotImplementedError("This program takes only token ids.")

    def fail(self, state: Any, error: str) -> Transition:
        """Ends a path without a score, in place of the segment that `state` waits for."""
        return Transition(state, Finish(End.TOOL_FAILURE, error=error))

    def retry(self, state: Any) -> Transition | None:
        """Opens another attempt after a finished one, if the program has any and there is room."""
        return None


def try_start(program: Program, task: Task, timeout: float) -> None:
    """Plays a task up to its first turn, and so raises what a bad template or world would."""
    with Executor(workers=1, timeout=timeout) as executor:
        transition = _after_jobs(program, program.start(task), executor)
        if not transition.opens_turn:
            return
        if isinstance(transition.request, Finish) and transition.request.score is None:
            raise Halt(f"{transition.request.error}.")
        _after_jobs(program, program.cut(transition.state), executor)  # This closes a world.


def _after_jobs(program: Program, transition: Transition, executor: Executor) -> Transition:
    while isinstance(transition.request, RunJobs) and not transition.opens_turn:
        executor.submit(None, transition.request.jobs)
        ((_, outcomes),) = executor.collect(wait=True)
        transition = program.resume(transition.state, outcomes)
    return transition
