"""The values with which a family describes its layers. `parts` has the code that runs each."""

import dataclasses
from typing import Literal, NamedTuple

from agentrl_jax.models.layers.rope import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """Softmax attention, in which a group of query heads shares a key and a value.

    Attributes:
      scale: multiplies the scores.
      window: if set, a token sees only so many, itself included.
      has_biases: on the queries, keys and values.
      normed: whether queries and keys are normalised by "head", over "all" heads, or not.
      norms_values: whether each head of the values is normalised, without a weight.
      keys_are_values: whether one projection gives both.
      has_output_gate: whether the queries' projection also gives a gate for the output.
      shared_as: the name under which later layers find its keys and values.
      reads_shared: whether it has none of its own, and reads the last of that name.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int | None = None
    has_biases: bool = False
    normed: Literal["head", "all", None] = None
    norms_values: bool = False
    keys_are_values: bool = False
    has_output_gate: bool = False
    shared_as: str | None = None
    reads_shared: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet (Yang et al., 2025), after a causal convolution over `taps` tokens.

    The rows of its first projection, and of the convolution, lie by key head: its query, its key,
    and then its values. A `tensor` device's shard thus holds whole heads.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Of the convolution, for each key head."""
        return 2 * self.key_size + self.value_heads // self.key_heads * self.value_size


@dataclasses.dataclass(frozen=True)
class Mlp:
    """A gated MLP with `size` units."""

    size: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """`count` gated MLPs with `size` units, of which a router chooses `active` for each token.

    Attributes:
      renormalized: whether the chosen experts' weights are made to add up to 1.
      shared: runs for every token, behind a sigmoid gate.
      beside: runs for every token, and both it and the experts get norms of their own.
    """

    count: int
    active: int
    size: int
    renormalized: bool = True
    shared: Mlp | None = None
    beside: Mlp | None = None


class Norms(NamedTuple):
    """The names of the norms around a layer's two parts. None stands where it has no norm."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """A mixer, which reads other tokens, and then an MLP. Each adds to the residual stream.

    Attributes:
      residual_scale: multiplies what they add.
      own_input_size: of an embedding that this layer alone reads, or 0.
      scales_output: whether the stream is multiplied by a stored number at the end.
    """

    mixer: Attention | DeltaNet
    mlp: Mlp | Experts
    norms: Norms = dataclasses.field(default_factory=Norms)
    residual_scale: float = 1.0
    own_input_size: int = 0
    scales_output: bool = False

    def without_positions(self) -> "Layer":
        """Equal for layers that can run in one scan. Windows and rotations are its inputs."""
        if not isinstance(self.mixer, Attention):
            return self
        mixer = dataclasses.replace(self.mixer, rope=Rope(), window=None)
        return dataclasses.replace(self, mixer=mixer)


class Ends(NamedTuple):
    """What is done to embeddings and logits. With a cap c, a logit z becomes c·tanh(z/c)."""

    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
