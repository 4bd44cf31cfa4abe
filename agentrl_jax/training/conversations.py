"""From a command's settings to its conversations in tokens. It loads no JAX."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from agentrl_jax.agents.conversations import Transcriber
from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.agents.limits import Limits
from agentrl_jax.base.errors import UsageError, reading
from agentrl_jax.base.options import Values, build
from agentrl_jax.data.conversations import (
    HEADERS,
    PLAYED_IN,
    Conversation,
    is_conversation,
    parse_conversation,
)
from agentrl_jax.data.drafts import has_question
from agentrl_jax.data.examples import PARSERS, Example, is_pair, label_of, parse_pair
from agentrl_jax.data.records import Record, read_records
from agentrl_jax.data.tasks import ColumnOptions
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.options import EnvOptions
from agentrl_jax.envs.recorded import is_lost
from agentrl_jax.training.setup import Setup, with_template_arguments

if TYPE_CHECKING:
    from agentrl_jax.models.model import Model
    from agentrl_jax.training.policy import Policy

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Renderer:
    """Conversations in one model's tokens, within a command's limits."""

    transcriber: Transcriber
    limits: Limits
    context: int

    def spans(self, conversation: Conversation) -> list[Span] | None:
        """None, if it is too long."""
        spans = self.transcriber.spans(conversation)
        prompt = len(spans[0].tokens)
        response = sum(len(span.tokens) for span in spans[1:])
        is_within_limits = (
            prompt <= self.limits.max_prompt_tokens
            and response <= self.limits.max_response_tokens
            and prompt + response <= self.context
        )
        return spans if is_within_limits else None

    def rows(self, example: Example) -> list[list[Span]] | None:
        """None, if any of its conversations is too long."""
        rows = [row for row in map(self.spans, example.conversations) if row]
        return from_first_difference(rows) if len(rows) == len(example.conversations) else None


@dataclasses.dataclass(frozen=True)
class Shown:
    """The first conversation, with its trained tokens between ⟦ and ⟧, and the counts of all."""

    text: str
    tokens: int
    trained_tokens: int
    count: int
    overlong: int


def from_first_difference(rows: Sequence[list[Span]]) -> list[list[Span]]:
    """The two rows of a pair are trained from the first turn in which they differ."""
    if len(rows) == 1:
        return list(rows)
    alike = [list(a.tokens) == list(b.tokens) for a, b in zip(*rows, strict=False)]
    shared = [*alike, False].index(False)
    return [[span._replace(trained=False) for span in row[:shared]] + row[shared:] for row in rows]


def make_renderer(setup: Setup | None, values: Values, model: "Model | Policy") -> Renderer:
    """With a `setup`, conversations become rollouts of its environment."""
    limits = build(Limits, values)
    if setup:
        rules = setup.rules(setup.environment(), model)
        transcriber = Transcriber(rules.env, rules.chat, limits.max_observation_tokens)
    else:
        chat = with_template_arguments(model.chat, values)
        transcriber = Transcriber(_stand_in_environment(build(EnvOptions, values)), chat)
    return Renderer(transcriber, limits, model.config.context)


def settings_with_conversations(values: Values, setup: Setup | None) -> set[str]:
    """Those of "train_data" and "eval_data" that hold conversations, which `setup` leaves unread.

    Without an environment, both do. With one, a file's first record decides, and one that is also
    a task counts as a task if the environment can demonstrate it.
    """
    given = {name for name in ("train_data", "eval_data") if values[name]}
    if not setup:
        return given
    columns = build(ColumnOptions, values)
    only_conversations, also_tasks = set(), set()
    for setting in sorted(given):
        if not isinstance(values[setting], str) or is_lost(values[setting]):
            continue
        with reading(setting):
            first = next(read_records(values[setting], (*columns.headers, *HEADERS)))
        is_example = PLAYED_IN in first.fields or _suits_the_objective(first, values, setting)
        if is_conversation(first) and has_question(first, columns) and not is_example:
            also_tasks.add(setting)
        elif is_conversation(first) or is_example:
            only_conversations.add(setting)
            setup.holds_no_tasks(setting)
    if also_tasks and setup.environment().demonstrate:
        _log.info("The records have both questions and conversations. The questions are used.")
        return only_conversations
    for setting in also_tasks:
        setup.holds_no_tasks(setting)
    return only_conversations | also_tasks


def read_conversations(values: Values, setting: str) -> list[Conversation]:
    """Those of "train_data" or "eval_data", up to the `limit`."""
    with reading(setting):
        records = list(read_records(values[setting], HEADERS))[: values["limit"]]
        if any(label_of(record) == 0 and "completion" in record.fields for record in records):
            message = "`%s`: completions with a false label are imitated too. See `objective=kto`."
            _log.warning(message, setting)
        return [parse_conversation(record) for record in records]


def read_examples(values: Values, setting: str) -> list[Example]:
    """As `read_conversations`, for the `objective`. Pairs of equal sides are left out."""
    _, parse = PARSERS[values["objective"]]
    with reading(setting):
        examples = list(map(parse, list(read_records(values[setting], HEADERS))[: values["limit"]]))
        useful = [example for example in examples if not _has_equal_sides(example)]
        if not useful:
            raise UsageError("the two sides of every pair are equal.")
    if left_out := len(examples) - len(useful):
        _log.warning("`%s`: %d pairs have equal sides, and are left out.", setting, left_out)
    return useful


def example_in(record: Record) -> Example:
    """A pair, if it is one, or else a conversation."""
    return parse_pair(record) if is_pair(record) else Example((parse_conversation(record),))


def show_conversation(values: Values, model: "Model | Policy", records: Iterable[Record]) -> Shown:
    """What `sft` would make of the records, with these settings."""
    no_data = {"train_data": None, "eval_data": None}
    setup = Setup(values | no_data) if build(EnvOptions, values).name else None
    renderer = make_renderer(setup, values, model)
    examples = [example_in(record) for record in records]
    rows = from_first_difference([renderer.transcriber.spans(x) for x in examples[0].conversations])

    def marked(span: Span) -> str:
        text = model.chat.tokenizer.decode(span.tokens, special=True)
        return f"⟦{text}⟧" if span.trained else text

    spans = [span for row in rows for span in row]
    return Shown(
        text="\n\nRejected:\n\n".join("".join(map(marked, row)) for row in rows),
        tokens=sum(len(span.tokens) for span in spans),
        trained_tokens=sum(len(span.tokens) for span in spans if span.trained),
        count=len(examples),
        overlong=sum(renderer.rows(example) is None for example in examples),
    )


def _suits_the_objective(first: Record, values: Values, setting: str) -> bool:
    """Any objective but the likelihood trains only on examples. It may be evaluated on tasks."""
    if values.get("objective") not in PARSERS:
        return False
    column, _ = PARSERS[values["objective"]]
    return setting == "train_data" or column in first.fields


def _has_equal_sides(example: Example) -> bool:
    first, *others = [conversation.messages for conversation in example.conversations]
    return first in others


def _stand_in_environment(options: EnvOptions) -> Environment:
    """Unless a protocol or an answer format is asked for, only the template adds to a record."""
    env = Environment(
        protocol=options.protocol or "tags",
        answer_format=options.answer_format,
        system_prompt=options.system_prompt,
        instruction=options.instruction or "",
    )
    if options.protocol or options.answer_format:
        return env
    system_prompt = options.system_prompt or ""
    return dataclasses.replace(
        env, protocol="json", answer_format="plain", system_prompt=system_prompt
    )
