"""The settings that make an environment: a named one, and what they add to it or replace."""

import dataclasses

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.envs.environment import PROTOCOLS
from agentrl_jax.text.answer_formats import ANSWER_FORMATS
from agentrl_jax.tools.sandbox import SandboxOptions

OWN_NAMES = ("qa", "lookup", "sokoban", "frozenlake", "search", "math", "searchgym", "sql")
# The arguments of these may name code, files or servers.
OPEN_NAMES = ("gym", "reasoning_gym", "textarena", "openenv", "mix")
NAMES = (*OWN_NAMES, *OPEN_NAMES)
CHOICES = f"{', '.join(NAMES)} or package.module:factory"


@dataclasses.dataclass(frozen=True)
class EnvOptions(Options):
    env: str | None = option(
        None,
        f"The environment: {CHOICES}. If unset, it is qa when there are `tools`, `mcp`, a "
        "`reward` or an agent.",
        objects=True,
    )
    env_args: str | None = option(
        None, "A JSON object of arguments for the environment's factory.", objects=True
    )
    tools: str | None = option(
        None,
        "More tools, as package.module:function or file.py:function, between commas.",
        objects=True,
    )
    mcp: str | None = option(
        None, "More tools from MCP, as a server's URL or command, or a JSON file of servers."
    )
    mcp_read_only: bool = option(
        False, "Treat every MCP tool as free of side effects, whatever it declares."
    )
    reward: str | None = option(
        None,
        "Your own reward as package.module:function, or judge for a model as the judge.",
        objects=True,
    )
    agent: str | None = option(
        None,
        "Your own agent as file.py:function. It is called with the task, a base URL and an API "
        "key, and returns the reward.",
        objects=True,
    )
    agent_command: str | None = option(
        None,
        "Your own agent as a command. It gets OPENAI_BASE_URL, OPENAI_API_KEY and the task on "
        "standard input, and prints the reward last.",
    )
    agent_replay: bool = option(
        True, "Let a tree branch by running the agent again. Its tools then run again too."
    )
    roles: str | None = option(
        None,
        'A JSON object of the roles that an agent names as its model, such as {"planner": {}, '
        '"worker": {"policy": "worker"}}.',
        objects=True,
    )
    protocol: str | None = option(
        None,
        "How tool calls and their results are written. If unset, it is tags.",
        choices=[*PROTOCOLS],
    )
    answer_format: str | None = option(
        None,
        "How the policy must mark its answer. If unset, it follows from `protocol`.",
        choices=[*ANSWER_FORMATS],
    )
    system_prompt: str | None = option(
        None,
        "The system message. If unset, it explains the tools and the answer format. "
        "{NAME} stands for the task's column of that name.",
        text=True,
    )
    instruction: str | None = option(
        None,
        "The user message. The question takes the place of {question} in it, or follows it. "
        "{NAME} stands for the task's column of that name.",
        text=True,
    )
    chat_template_args: str | None = option(
        None,
        'A JSON object of variables for the chat template, such as {"enable_thinking": false}.',
        objects=True,
    )
    rebuild_context: bool = option(
        False, "Show each turn the past calls and results, but none of the earlier reasoning."
    )

    @property
    def name(self) -> str | None:
        """The environment that is meant, also when it is only implied."""
        if self.env:
            return self.env
        implies_one = self.tools or self.mcp or self.reward or self.agent or self.agent_command
        return "qa" if implies_one else None


@dataclasses.dataclass(frozen=True)
class SearchOptions(Options):
    corpus: str | None = option(
        None,
        "Files of documents to search. If unset, the tasks' own paragraphs are searched.",
        objects=True,
    )
    search_results: int = option(3, "How many pages each search shows.", low=1, high=100)
    retriever_url: str | None = option(
        None, "The address of a retrieval server, in place of `corpus`."
    )
    retriever_timeout: float = option(
        60.0, "The seconds that one request to the retrieval server may take.", low=0.001
    )
    retriever_patience: float = option(
        600.0, "The seconds that the retrieval server may be out before the run stops.", low=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corpus and self.retriever_url:
            raise UsageError("Pass `corpus` or `retriever_url`, not both.")


@dataclasses.dataclass(frozen=True)
class JudgeOptions(Options):
    judge_url: str | None = option(
        None, "The judge's OpenAI-compatible server. Its key is read from $JUDGE_API_KEY."
    )
    judge_model: str | None = option(None, "The judge's model, as its server names it.")
    judge_rubric: str | None = option(
        None,
        "What the judge is to look for. If unset, it judges whether the answer is right.",
        text=True,
    )
    judge_rate: float | None = option(
        None, "The most requests that each host sends to the judge per minute.", low=0.001
    )
    judge_patience: float = option(
        600.0, "The seconds that the judge may be out before the run stops.", low=0
    )
    judge_cache: str | None = option(
        None, "An SQLite file that keeps the judge's scores across runs."
    )


GROUPS = (EnvOptions, SearchOptions, SandboxOptions, JudgeOptions)
