"""From the blocks' flags to a `Method`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from agentrl_jax import estimators
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import json_object, load
from agentrl_jax.base.options import option
from agentrl_jax.estimators import signal_credit
from agentrl_jax.methods import options
from agentrl_jax.methods.blocks import BRANCHINGS, CREDITS, LOSSES
from agentrl_jax.methods.method import TREES, Growth, Method, Objective

_MOST_PATHS = 8192
_GAINS = CREDITS["turn_group"][1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodOptions(
    options.ScheduleOptions,
    options.EditOptions,
    options.RewardOptions,
    options.LossOptions,
    options.CreditOptions,
    options.GrowthOptions,
):
    method: str = option("at2po", "A name from `agentrl methods`, or package.module:name.")

    def build(self, max_turns: int = 6) -> Method:
        growth, signal = self._growth(max_turns), self._signal()
        objective = self._objective(signal)
        for is_wrong, reason in self._conflicts(growth, objective, signal, max_turns):
            if is_wrong:
                raise UsageError(reason)
        return Method(
            growth,
            self.leaves or growth.paths,
            self._credit(),
            objective,
            exact_leaves=bool(self.leaves),
            leaves_per_chain=self.leaves_per_chain,
            signal=signal,
            needs_scores=self.credit in ("turn_score", "sibling"),
            rewards=self,
            edits=self,
            schedule=self,
        )

    def _growth(self, max_turns: int) -> Growth:
        budget = self.chains + self.branches
        own = {"penalty": self.branch_penalty, "damping": self.branch_damping, "budget": budget}
        own |= {"each": self.branches, "chains": self.chains, "split_budget": self.split_budget}
        function = self._function("branching", BRANCHINGS, own, ("turns", "key"), count=1)
        plain = Growth(self.chains, self.rounds, self.branches, function)
        changes: dict[str, dict[str, Any]] = {
            "subtree": {"branches": self.chains * self.branches},
            "every_turn": {
                "branches": self.chains * (max_turns + 1) * self.branches,
                "single_turns": True,
            },
            "failures": {
                "branches": self.chains * self.branches**self.rounds,
                "retries": True,
                "budget": self.chains * sum(self.branches**i for i in range(self.rounds + 1)),
            },
            # Each new chain may live through all its turns before the next begins.
            "adaptive": {
                "rounds": 1 + budget * (max_turns + 1),
                "budget": budget,
                "head_entropy": True,
            },
        }
        return (
            dataclasses.replace(plain, **changes.get(self.branching, {})) if self.rounds else plain
        )

    def _signal(self) -> str | None:
        readable = CREDITS.get(self.credit, (None, ()))[1] or (_GAINS if self.clip_beta else ())
        return self.signal or next(iter(readable), None)

    def _credit(self) -> Callable[[estimators.Turns], estimators.Credit]:
        names = "value_mode", "advantage_mode", "normalize_leaves", "divide_by_std", "joint", "band"
        tuned = {
            name: getattr(self, name) for name in ("gamma", "lam", "step_weight", "invalid_cost")
        }
        own = {name: getattr(self, name) for name in names} | {"temperature": self.gate_temperature}
        table = {name: function for name, (function, _) in CREDITS.items()}
        credit = self._function("credit", table, own | tuned, ("turns",))
        for name, value in tuned.items():
            if value is not None and name not in credit.keywords:
                raise UsageError(f"--credit={self.credit} has no use for --{name}.")
        if "axis_name" in inspect.signature(credit).parameters:
            credit = functools.partial(credit, axis_name=TREES)

        def with_clip_scale(turns: estimators.Turns) -> estimators.Credit:
            scale = signal_credit.gain_clip_scale(turns, beta=self.clip_beta)
            return dataclasses.replace(credit(turns), clip_scale=scale)

        return with_clip_scale if self.clip_beta else credit

    def _objective(self, signal: str | None) -> Objective:
        own = {n: getattr(self, n) for n in ("clip_low", "clip_high", "dual_clip", "keep_gradient")}
        loss = self._function(
            "loss", LOSSES, own, ("logprobs", "old", "advantages", "ids", "weights")
        )
        sees_all = self.entropy_weight or self.entropy_scaling or signal in ("critic", "teacher")
        return Objective(
            loss,
            self.aggregation,
            self.kl_weight,
            needs_advantage=self.loss in LOSSES and not sees_all,
            scales_clip="clip_scale" in inspect.signature(loss).parameters,
            entropy_weight=self.entropy_weight,
            entropy_scaling=self.entropy_scaling,
            turns_once=self.turns_once,
            critic_learning_rate=self.critic_learning_rate if signal == "critic" else None,
            value_weight=self.value_weight,
        )

    def _function(
        self, flag: str, table: dict, settings: dict[str, Any], arguments: tuple, **keywords: Any
    ) -> functools.partial:
        """One of ours with those `settings` that it takes, or a user's with the flag's own."""
        name, given = (
            getattr(self, flag),
            json_object(getattr(self, f"{flag}_args"), f"{flag}_args"),
        )
        if name in table:
            if given:
                raise UsageError(f"--{flag}_args is for your own function, not --{flag}={name}.")
            takes = inspect.signature(table[name]).parameters
            own = {
                key: value for key, value in settings.items() if key in takes and value is not None
            }
            return functools.partial(table[name], **own)
        if ":" not in name:
            raise UsageError(f"--{flag}={name}: use {', '.join(table)} or package.module:function.")
        try:
            signature = inspect.signature(function := load(name, flag))
            supplied = {
                n: 0 for n in ("round", "axis_name", "clip_scale") if n in signature.parameters
            }
            signature.bind(*arguments, **keywords, **supplied, **given)
        except TypeError as error:
            raise UsageError(f"--{flag}={name} with its --{flag}_args: {error}.") from None
        return functools.partial(function, **given)

    def _conflicts(
        self, growth: Growth, objective: Objective, signal: str | None, max_turns: int
    ) -> list[tuple[Any, str]]:
        ours, readable = self.credit in CREDITS, CREDITS.get(self.credit, (None, ()))[1]
        is_read = readable or self.clip_beta or signal == "teacher" or not ours
        return [
            (
                readable and signal not in readable,
                f"--credit={self.credit} cannot read --signal={signal}.",
            ),
            (
                signal and not is_read,
                f"Nothing reads --signal={signal}. Choose a --credit that does.",
            ),
            (
                self.clip_beta and signal not in _GAINS,
                f"--clip_beta needs a gain, not --signal={signal}.",
            ),
            (
                self.clip_beta and not objective.scales_clip,
                "--clip_beta needs a loss with `clip_scale`.",
            ),
            (growth.paths > _MOST_PATHS, f"A tree may have {_MOST_PATHS} paths. Lower --rounds."),
            (
                self.replay and self.leaves,
                "--replay puts a chain in another's place. Remove --leaves.",
            ),
            (self.keep_gradient and self.loss != "ppo", "--keep_gradient needs --loss=ppo."),
            (
                growth.single_turns and ours and self.credit != "sibling",
                "Branches of one turn earn no reward. Use --credit=sibling.",
            ),
            (growth.single_turns and growth.rounds > 1, "--branching=every_turn takes --rounds=1."),
            (
                growth.retries and ours and self.credit != "attempt",
                "Only --credit=attempt sees the rewards of attempts that were retried.",
            ),
            (
                self.split_budget and not growth.head_entropy,
                "--split_budget needs --branching=adaptive.",
            ),
            (
                growth.rounds and (self.replay or self.last_turn_first),
                "--replay and --last_turn_first work on whole chains. Set --rounds=0.",
            ),
            (
                self.replay and (signal or self.credit != "grpo"),
                "--replay needs --credit=grpo alone.",
            ),
            (
                self.steps_per_turn and ours and self.credit not in ("none", "sibling"),
                "Episodes that --steps_per_turn cuts earn no reward. Use --credit=none or sibling.",
            ),
            (
                self.corridor_penalty and not self.entropy_weight,
                "--corridor_penalty needs --entropy_weight.",
            ),
            (max(self.caps, default=0) > max_turns, f"--turn_caps passes --max_turns={max_turns}."),
        ]
