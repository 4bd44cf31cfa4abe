"""The flags that choose an environment and its tasks."""

import dataclasses
from collections.abc import Callable

from agentrl_jax.data.documents import read_documents
from agentrl_jax.data.tasks import Task, read_tasks, shuffled, spread
from agentrl_jax.envs.bm25 import Bm25
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.lookup import LookupEnv, lookup_task
from agentrl_jax.envs.search import SearchEnv
from agentrl_jax.errors import UsageError
from agentrl_jax.options import Options, option
from agentrl_jax.text.protocols import JsonProtocol, TagProtocol, ToolProtocol

_LOOKUP_EVAL_TASKS = 512


@dataclasses.dataclass(frozen=True)
class TaskOptions(Options):
    env: str | None = option(None, "The environment.", choices=["lookup", "search"])
    train_data: str | None = option(None, "Comma-separated JSON, JSON Lines or Parquet files.")
    eval_data: str | None = option(None, "The same, for evaluation.")
    limit: int | None = option(None, "Use this many tasks, spread over the sources.", low=1)
    corpus: str | None = option(None, "Comma-separated files of documents, for BM25 search.")
    search_results: int = option(3, "Pages shown per search.", low=1)
    protocol: str = option("tags", "How `search` is called.", choices=["tags", "json"])

    def environment(self) -> Environment:
        if self._is_generated():
            return LookupEnv()
        if not self.corpus:
            raise UsageError("--env=search needs documents to search: pass --corpus=FILE.")
        protocol: ToolProtocol = TagProtocol({"search": "query"})
        if self.protocol == "json":
            protocol = JsonProtocol()
        return SearchEnv(Bm25(read_documents(self.corpus)).search, protocol, self.search_results)

    def training_tasks(self, seed: int) -> Callable[[int], Task]:
        """An endless stream."""
        if not self._is_generated():
            return shuffled(self._read("train_data"), seed)
        return lambda i: lookup_task(f"train/{seed}/{i % self.limit if self.limit else i}")

    def evaluation_tasks(self) -> list[Task]:
        if not self._is_generated():
            return self._read("eval_data")
        return [lookup_task(f"eval/{i}") for i in range(self.limit or _LOOKUP_EVAL_TASKS)]

    def _is_generated(self) -> bool:
        if not self.env:
            raise UsageError("--env is required: lookup or search.")
        for field in dataclasses.fields(self):
            unused = self.env == "lookup" and field.name not in ("env", "limit")
            if unused and getattr(self, field.name) != field.default:
                raise UsageError(f"--env=lookup generates its own world. Remove --{field.name}.")
        return self.env == "lookup"

    def _read(self, flag: str) -> list[Task]:
        if not (paths := getattr(self, flag)):
            raise UsageError(f"--env={self.env} needs questions: pass --{flag}=FILE.")
        tasks = spread(read_tasks(paths), self.limit)
        if blank := [task.question for task in tasks if not task.answers]:
            raise UsageError(
                f"--{flag}: {len(blank)} questions have no answer, such as {blank[0]!r}."
            )
        return tasks
