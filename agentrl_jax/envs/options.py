"""The settings that make an environment: a named one, and what they add to it or replace."""

import dataclasses

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.envs.environment import PROTOCOLS
from agentrl_jax.text.answer_formats import ANSWER_FORMATS
from agentrl_jax.tools.sandbox import SandboxOptions

NAMES = ("qa", "lookup", "sokoban", "frozenlake", "gym", "search", "math")
CHOICES = f"{', '.join(NAMES)} or package.module:factory"


@dataclasses.dataclass(frozen=True)
class EnvOptions(Options):
    env: str | None = option(
        None, f"One of {CHOICES}. Unset: qa, with `tools`, `mcp` or `reward`.", objects=True
    )
    env_args: str | None = option(
        None, "A JSON object of arguments for the environment's factory.", objects=True
    )
    tools: str | None = option(
        None, "More tools: comma-separated package.module:function.", objects=True
    )
    mcp: str | None = option(None, "More tools: an MCP server's URL or command, or a JSON file.")
    mcp_read_only: bool = option(False, "No MCP tool has side effects, whatever it says.")
    reward: str | None = option(None, "package.module:function, or judge.", objects=True)
    protocol: str | None = option(None, "How tools are called. Unset: tags.", choices=[*PROTOCOLS])
    answer_format: str | None = option(None, "Unset: by `protocol`.", choices=[*ANSWER_FORMATS])
    system_prompt: str | None = option(
        None, "Text or @FILE. Unset: it explains the tools and the answer format.", text=True
    )
    instruction: str | None = option(
        None, "Text or @FILE: the user message, around {question} or before it.", text=True
    )
    chat_template_args: str | None = option(
        None, 'JSON, such as {"enable_thinking": false}.', objects=True
    )
    rebuild_context: bool = option(
        False, "Each turn sees past calls and results, but no reasoning."
    )

    @property
    def name(self) -> str | None:
        """The environment that is meant, also when it is only implied."""
        if self.env:
            return self.env
        return "qa" if self.tools or self.mcp or self.reward else None


@dataclasses.dataclass(frozen=True)
class SearchOptions(Options):
    corpus: str | None = option(
        None, "Files of documents. Unset: the tasks' own paragraphs.", objects=True
    )
    search_results: int = option(3, "Pages shown per search.", low=1, high=100)
    retriever_url: str | None = option(None, "A retrieval server, in place of `corpus`.")
    retriever_timeout: float = option(60.0, "Seconds for one request to it.", low=0.001)
    retriever_patience: float = option(600.0, "Seconds of its outage before the run stops.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corpus and self.retriever_url:
            raise UsageError("Pass `corpus` or `retriever_url`, not both.")


@dataclasses.dataclass(frozen=True)
class JudgeOptions(Options):
    judge_url: str | None = option(None, "An OpenAI-compatible server. $JUDGE_API_KEY is its key.")
    judge_model: str | None = option(None, "As that server names it.")
    judge_rubric: str | None = option(None, "Text or @FILE. Unset: is it right?", text=True)
    judge_rate: float | None = option(None, "Most requests per minute and host.", low=0.001)
    judge_cache: str | None = option(None, "An SQLite file that keeps the scores across runs.")


GROUPS = (EnvOptions, SearchOptions, SandboxOptions, JudgeOptions)
