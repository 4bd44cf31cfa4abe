"""Rounds of gathering records and fitting a model to them.

rounds.json                    the format version and the settings
round-N/POLICY/records.jsonl   what the round gathered
round-N/POLICY/fit/            a run of `sft`
round-N/gathered.json          how many records each policy got, once all are saved
round-N/round.json             the round's summary, once it is done
"""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
from etils import epath

from agentrl_jax.base.arguments import expect_function, path_text, wrong_type
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, build, names_of, option, refuse_unknown
from agentrl_jax.base.progress import shown_by_default
from agentrl_jax.envs.recorded import recordable
from agentrl_jax.envs.roles import POLICY, check_policy_name
from agentrl_jax.runs import work
from agentrl_jax.runs.folder import write_lines
from agentrl_jax.runs.storage import locate, locked, refuse_wildcards
from agentrl_jax.training.options import ObjectiveOptions, SftOptions
from agentrl_jax.training.settings import SFT, absolute, with_absolute_paths
from agentrl_jax.training.supervise import supervise

_log = logging.getLogger(__name__)
_SET_BY_EACH_ROUND = {"model", "train_data", "run_dir"}


@dataclasses.dataclass(frozen=True)
class RoundOptions(Options):
    run_dir: str | None = option(None, "The folder of all rounds. If it holds some, they resume.")
    rounds: int = option(3, "The total number of rounds, so raising it continues.", low=1)
    epochs: float = option(1.0, "How often a fit passes over its records.", low=1e-3)
    accumulate: bool = option(False, "Fit to the records of all rounds so far, and not the last's.")
    restart: bool = option(
        False, "Start each fit from the first model, which is then also the reference."
    )


class Round(NamedTuple):
    """What `gather` is given.

    Attributes:
      number: from 1.
      model: the name of the latest model, or a dictionary of such names.
      scratch: a folder that is kept until the round's records are saved.
    """

    number: int
    model: Any
    scratch: str


def train_in_rounds(
    model: Any,
    gather: Callable[[Round], Any],
    *,
    run_dir: str | os.PathLike,
    score: Callable[[Any], Mapping[str, Any]] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """In each round, gathers records with the latest model, fits to them, and scores the result.

    The same call resumes inside a round. Saved records are not gathered again, and a fit goes on
    from its checkpoint. A round without records warns, and leaves the model as it is.

        def gather(round):
            found = collect(round.model, env, tasks, seed=round.number, scratch=round.scratch)
            return found["records"]

        train_in_rounds("out/warm", gather, run_dir="out/rounds", rounds=3)

    Args:
      model: a name that `load_model` takes. Or a dictionary of such names, by policy, each of which
        is fitted to records of its own.
      gather: `gather(round)` returns dictionaries in a layout of `sft`, or a list of those for each
        policy. A round has its `number` from 1, the latest `model`, and a `scratch` folder.
      run_dir: holds each round's records and fits.
      score: `score(model)` returns the figures of a round's result, as JSON.
      **options:
        rounds: in total (3).
        epochs: how often a fit passes over its records (1), unless `steps` is given.
        accumulate: fit to the records of all rounds so far.
        restart: start each fit from the first model, which is then also the reference.
        Any other goes to `supervise`, such as `objective`, `learning_rate` or `env`.

    Returns:
      For each round its number as "round", how many "records" it gathered, the last "loss" of its
      fit, the resulting "model" and any "scores". With several policies, the middle three are
      dictionaries.
    """
    return Rounds(model, gather, score, options | {"run_dir": run_dir}).run()


class Rounds:
    """Making it checks the settings. Those of `gather`, if it has any, are recorded with them."""

    def __init__(
        self,
        model: Any,
        gather: Callable[[Round], Any],
        score: Callable[[Any], Mapping[str, Any]] | None,
        options: Values,
        gather_settings: Values | None = None,
    ):
        known = (SFT.defaults.keys() - _SET_BY_EACH_ROUND) | names_of(RoundOptions)
        refuse_unknown(options, known, "train_in_rounds")
        if jax.process_count() > 1:
            raise UsageError("Rounds run on one host.")
        expect_function("gather", gather, ("round",))
        if score is not None:
            expect_function("score", score, ("model",))
        options = with_absolute_paths(options)
        self._folder = locate(path_text(options["run_dir"], "run_dir"))
        self._options = build(RoundOptions, options)
        self._fit = {name: x for name, x in options.items() if name not in names_of(RoundOptions)}
        build(ObjectiveOptions, self._fit).refuse_unread()
        self._batch_size = build(SftOptions, self._fit).prompts_per_step
        self._gather, self._score = gather, score
        self._has_several = isinstance(model, Mapping)
        self._first = _names_by_policy(model if self._has_several else {POLICY: model})
        values = SFT.defaults | (gather_settings or {}) | dataclasses.asdict(self._options)
        values |= self._fit | {"model": self._as_given(self._first), "rounds": None}
        self._settings = {name: recordable(value) for name, value in values.items()}

    def run(self) -> list[dict[str, Any]]:
        manifest = self._folder / "rounds.json"
        refuse_wildcards(self._folder)
        if self._folder.exists() and not manifest.exists():
            _refuse_unless_empty(self._folder)
        models, summaries = self._first, []
        with shown_by_default(), locked(self._folder):
            work.begin_or_resume(manifest, self._settings)
            for number in range(1, self._options.rounds + 1):
                counts = self._gathered(number, models)
                models = models | {
                    policy: str(self._place(number, policy) / "fit")
                    for policy, count in counts.items()
                    if count
                }
                summaries.append(self._summary(number, counts, models))
        return summaries

    def _gathered(self, number: int, models: Mapping[str, str]) -> dict[str, int]:
        """How many records each policy has got."""
        marker, scratch = self._place(number, "gathered.json"), self._place(number, ".scratch")
        if not marker.exists():
            _log.info("Round %d of %d: gathering.", number, self._options.rounds)
            found = self._gather(Round(number, self._as_given(models), str(scratch)))
            by_policy = found if self._has_several else {POLICY: found}
            if not isinstance(by_policy, Mapping) or by_policy.keys() != models.keys():
                raise UsageError(f"`gather` must return records for each of: {', '.join(models)}.")
            counts = {name: self._save(number, name, own) for name, own in by_policy.items()}
            work.write_json(marker, counts)
        scratch.rmtree(missing_ok=True)
        return work.read_json(marker)

    def _save(self, number: int, policy: str, found: Any) -> int:
        is_iterable = isinstance(found, Iterable) and not isinstance(found, Mapping | str)
        records: list[Any] = list(found) if is_iterable else [None]
        if not all(isinstance(record, Mapping) for record in records):
            raise UsageError(f"`gather` must return a list of dictionaries, not {found!r:.60}.")
        if records:
            write_lines(self._place(number, policy) / "records.jsonl", records)
        else:
            _log.warning("Round %d has no records, so %r stays as it is.", number, policy)
        return len(records)

    def _summary(
        self, number: int, counts: Mapping[str, int], models: Mapping[str, str]
    ) -> dict[str, Any]:
        file = self._place(number, "round.json")
        if not file.exists():
            losses = {name: self._fitted(number, name) if counts[name] else None for name in counts}
            summary = {"records": self._as_given(counts), "loss": self._as_given(losses)}
            if self._score:
                summary["scores"] = self._score(self._as_given(models))
            work.write_json(file, summary)
        return {"round": number, "model": self._as_given(models)} | work.read_json(file)

    def _fitted(self, number: int, policy: str) -> float:
        """Fits one policy, and returns the loss of the last step."""
        _log.info("Round %d of %d: fitting %r.", number, self._options.rounds, policy)
        counts = {
            self._place(each, policy): work.read_json(self._place(each, "gathered.json"))[policy]
            for each in range(1, number + 1)
        }
        *earlier, place = [place for place, count in counts.items() if count]
        sources = [*earlier, place] if self._options.accumulate else [place]
        start = earlier[-1] / "fit" if earlier and not self._options.restart else None
        records = sum(counts[source] for source in sources)
        steps = math.ceil(self._options.epochs * records / self._batch_size)
        settings = {"env": None, "steps": steps} | self._fit
        files = [str(source / "records.jsonl") for source in sources]
        model = str(start or self._first[policy])
        return supervise(model, tasks=files, run_dir=str(place / "fit"), **settings)["loss"]

    def _place(self, number: int, name: str) -> epath.Path:
        return self._folder / f"round-{number}" / name

    def _as_given(self, by_policy: Mapping[str, Any]) -> Any:
        return dict(by_policy) if self._has_several else by_policy[POLICY]


def _names_by_policy(models: Mapping[Any, Any]) -> dict[str, str]:
    if not models:
        raise wrong_type("model", "a name, or a dictionary of names", models)
    for policy in models:
        check_policy_name(policy)
    return {policy: absolute(path_text(name, "model")) for policy, name in models.items()}


def _refuse_unless_empty(folder: epath.Path) -> None:
    if not folder.is_dir() or any(path.name != ".lock" for path in folder.iterdir()):
        raise UsageError(f"`run_dir={folder}` holds something else. Choose another folder.")
