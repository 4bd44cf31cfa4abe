"""The settings that put a server in the place of our own sampler."""

import dataclasses

from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, build, option
from agentrl_jax.serving.completions import Completions

_OF_OUR_SAMPLER = ("top_k", "dtype", "mesh", "kv_tokens", "step", "best")


@dataclasses.dataclass(frozen=True)
class EndpointOptions(Options):
    endpoint: str | None = option(
        None, "An OpenAI-compatible server that samples from `model`, in place of this process."
    )
    endpoint_model: str | None = option(
        None, "The name under which the `endpoint` serves the model, if it needs one."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.endpoint_model and not self.endpoint:
            raise UsageError("`endpoint_model` needs an `endpoint`.")


def connect(values: Values, rules: Rules) -> Completions | None:
    """The server that the settings name, if any, after a trial request."""
    options = build(EndpointOptions, values)
    if not options.endpoint:
        return None
    unread = [name for name in _OF_OUR_SAMPLER if values.get(name)]
    if values["top_p"] < 1:
        unread.append("top_p")
    if unread:
        raise UsageError(f"Remove `{unread[0]}`: with `endpoint`, the server runs the model.")
    return Completions(options.endpoint, rules.chat, options.endpoint_model, values["temperature"])
