"""The decoder. It reads a flat list of tokens; the `Pass` says who sees whom.

Parameters have Hugging Face's [out, in] layout. Layers of one shape are stacked on a leading axis,
under a key of `ModelConfig.stacks`. Activations are float32, and only the operands of matrix
products take the compute type. Under a mesh, each function sees one device's shards of the weights
and its own heads.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.models.block import Block, Given
from agentrl_jax.models.config import ModelConfig, is_stack
from agentrl_jax.models.description import Attention, Layer
from agentrl_jax.models.embedding import embed, final_states
from agentrl_jax.models.layers.kept import ONLY_KEPT
from agentrl_jax.models.parts.mlp import NO_ROUTE
from agentrl_jax.models.parts.scope import Pass, norm_initializer
from agentrl_jax.models.scanning import scan_layers
from agentrl_jax.models.usage import Usage
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.sharding import JOINED, TENSOR

Params = dict[str, Any]
_NO_WINDOW = 2**30


class _Carry(NamedTuple):
    """From layer to layer. `shared` has keys and values by `Attention.shared_as`."""

    x: jax.Array
    shared: dict[str, Any]
    usage: Usage | None


class _Input(NamedTuple):
    """Of one layer in a scan. `row` is its place in its stack, and `index` among all layers."""

    weights: Params
    row: Any
    index: Any
    given: Given


def forward(
    config: ModelConfig,
    params: Params,
    tokens: jax.Array,
    current: Pass,
    *,
    dtype: str,
    routes: jax.Array | None = None,
    rematerialize: bool = False,
) -> tuple[jax.Array, Usage | None]:
    """Runs tokens through all layers, in a scan over them.

    Args:
      config: the model's.
      params: its weights, with an adapter's if it has one.
      tokens: [L] ids.
      current: knows who sees whom. What its attention returns as a cache are its keys and values.
      dtype: of the products' operands.
      routes: [L, layers, A] from `forward_cached`. A token that has one takes it again.
      rematerialize: whether the backward pass computes each layer again, to save memory.

    Returns:
      [L, D] final hidden states, and the use of any experts.
    """
    x, own_inputs = embed(config, params, tokens, dtype)
    given = Given(own_input=own_inputs, routes=None if routes is None else routes.swapaxes(0, 1))
    layers = {name: [config.layers[i] for i in indices] for name, indices in config.stacks.items()}
    positioners = {name: _positioner(of_stack, current) for name, of_stack in layers.items()}

    def step(stack: str, carry: _Carry, own: _Input) -> _Carry:
        layer = layers[stack][0]
        angles, window = positioners[stack](own.row)
        name = _shared_name(layer)
        block = Block(config, dtype, current, layer, window)
        result: Any = block.apply(
            {"params": own.weights},
            carry.x,
            own.given._replace(angles=angles),
            carry.shared[name] if name else None,
        )
        x, cache, routing = result
        usage = carry.usage
        if usage and routing:
            usage = usage.add(own.index, routing, own.given.routes, current.is_real)
        return _Carry(x, carry.shared | {name: cache} if name else carry.shared, usage)

    inputs = {}
    for name, indices in config.stacks.items():
        index = np.array(indices)
        own = jax.tree.map(lambda x, index=index: x[index], given)
        inputs[name] = _Input(params[name], np.arange(len(index)), index, own)
    policy = None if rematerialize else ONLY_KEPT
    step = jax.checkpoint(step, prevent_cse=False, policy=policy, static_argnums=0)
    start = _Carry(x, _no_shared_yet(config, len(tokens)), Usage.zero(config))
    end = scan_layers(step, [name for name, _ in config.rows], inputs, start)
    return final_states(config, params, end.x), end.usage


def forward_cached(
    config: ModelConfig,
    weights: Params,
    tokens: jax.Array,
    current: Pass,
    caches: list[Any],
    *,
    dtype: str,
) -> tuple[jax.Array, list[Any], jax.Array | None]:
    """Runs tokens through all layers, each of which reads and extends its cache.

    Args:
      config: the model's.
      weights: from `sampling_weights`.
      tokens: [L] ids.
      current: also writes to the caches.
      caches: one per layer.
      dtype: of the products' operands.

    Returns:
      [L, D] final hidden states, the new caches, and with experts [L, layers, A] routes.
    """

    @functools.cache  # So each kind of layer is traced once.
    def block_and_angles(layer: Layer) -> tuple[Callable, Any]:
        angles, window = _positioner([layer], current)(0)
        return jax.jit(Block(config, dtype, current, layer, window).apply), angles

    x, own_inputs = embed(config, weights, tokens, dtype)
    caches = list(caches)
    routes = no_routes(config, len(tokens))
    for index, layer in enumerate(config.layers):
        apply_block, angles = block_and_angles(layer)
        given = Given(angles, None if own_inputs is None else own_inputs[index])
        owner = _owner_of_cache(config, index)
        x, cache, routing = apply_block(
            {"params": weights["layers"][index]}, x, given, caches[owner]
        )
        if owner == index:
            caches[index] = cache
        if routes is not None and routing:
            routes = routes.at[:, index].set((routing.taken + 1).astype(routes.dtype))
    return final_states(config, weights, x), caches, routes


def no_routes(config: ModelConfig, *shape: int) -> jax.Array | None:
    """[*shape, layers, A] for tokens that have no route yet, or None without experts."""
    if not config.experts:
        return None
    shape = (*shape, config.num_hidden_layers, config.experts.active)
    return jnp.full(shape, NO_ROUTE, config.route_type)


def sampling_weights(params: Params, *, config: ModelConfig, dtype: str) -> Params:
    """The weights for `forward_cached`: a replica's, a buffer per layer, matrices in `dtype`.

    Scanning would copy every weight, and the whole cache, for each sampled token. So would XLA on
    a GPU, to merge the products of one input, if their matrices were not joined here.
    """

    def converted(name: str, stack: jax.Array) -> jax.Array:
        holds_matrices = stack.ndim >= 3 and name != "conv1d"
        return stack.astype(dtype) if holds_matrices else stack

    stacks = {key: {n: converted(n, x) for n, x in params[key].items()} for key in config.stacks}
    head = output_weights(params).astype(dtype)
    whole = sharding.gather_weights(params | stacks | {"lm_head": head})
    layers = []
    for key, row in config.rows:
        layer = {name: stack[row] for name, stack in whole[key].items()}
        for name, parts in JOINED.items():
            if set(parts) <= layer.keys():
                layer[name] = jnp.concatenate([layer.pop(part) for part in parts])
        layers.append(layer)
    return {name: x for name, x in whole.items() if not is_stack(name)} | {"layers": layers}


def output_weights(params: Params) -> jax.Array:
    """[V, D] from hidden states to logits. A model without a head of its own ties it."""
    return params["lm_head"] if "lm_head" in params else params["embed_tokens"]


@functools.partial(jax.jit, static_argnums=0)
def init_params(config: ModelConfig, key: jax.Array) -> Params:
    """Random float32 weights. It consumes `key`."""
    embed_key, head_key, layer_key = jax.random.split(key, 3)
    normal = nn.initializers.normal(config.initializer_range)
    table_shape = (config.vocab_size, config.hidden_size)
    params = {
        "embed_tokens": normal(embed_key, table_shape),
        "norm": norm_initializer(config)(key, config.hidden_size),
    }
    layer_keys = jax.random.split(layer_key, config.num_hidden_layers)
    for name, indices in config.stacks.items():
        init_layer = functools.partial(_init_layer, config, config.layers[indices[0]])
        params[name] = jax.vmap(init_layer)(layer_keys[np.array(indices)])
    if not config.tie_word_embeddings:
        params["lm_head"] = normal(head_key, table_shape)
    if size := config.layers[0].own_input_size:
        table_key, projection_key = jax.random.split(embed_key)
        width = config.num_hidden_layers * size
        params["embed_tokens_per_layer"] = normal(table_key, (config.vocab_size, width))
        params["per_layer_model_projection"] = normal(projection_key, (width, config.hidden_size))
        params["per_layer_projection_norm"] = norm_initializer(config)(key, size)
    return params


def param_shapes(config: ModelConfig) -> Params:
    """The parameters' shapes and types, without allocating them."""
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


def _init_layer(config: ModelConfig, layer: Layer, key: jax.Array) -> Any:
    alone = Pass(
        positions=jnp.zeros(1),
        is_real=jnp.ones(1, bool),
        attend=lambda q, k, v, cache, window: (q, cache),
        recur=lambda inputs, cache: (inputs.heads(inputs.mixed).values, cache),
    )
    angles, _ = _positioner([layer], alone)(0)
    given = Given(angles, jnp.zeros((1, layer.own_input_size)))
    one_state = jnp.zeros((1, config.hidden_size))
    return Block(config, "float32", alone, layer).init(key, one_state, given, None)["params"]


def _positioner(layers: list[Layer], current: Pass) -> Callable[[Any], tuple[Any, Any]]:
    """Gives the angles and the window of one of `layers`, which differ in nothing else."""
    mixers = [layer.mixer for layer in layers if isinstance(layer.mixer, Attention)]
    if not mixers:
        return lambda row: (None, None)
    kinds = list(dict.fromkeys(mixers))
    angles = [kind.rope.angles(current.positions, kind.head_size) for kind in kinds]
    if len(kinds) == 1:
        return lambda row: (angles[0], kinds[0].window)
    kind_by_row = jnp.array([kinds.index(mixer) for mixer in mixers])
    windows = jnp.array([mixer.window or _NO_WINDOW for mixer in mixers])
    slides = any(mixer.window for mixer in mixers)
    stacked = jnp.stack(angles)
    return lambda row: (stacked[kind_by_row[row]], windows[row] if slides else None)


def _shared_name(layer: Layer) -> str | None:
    return layer.mixer.shared_as if isinstance(layer.mixer, Attention) else None


def _no_shared_yet(config: ModelConfig, tokens: int) -> dict[str, Any]:
    shared = {}
    for mixer in (layer.mixer for layer in config.layers):
        if isinstance(mixer, Attention) and mixer.shared_as:
            zeros = jnp.zeros((tokens, mixer.kv_heads // sharding.size(TENSOR), mixer.head_size))
            shared[mixer.shared_as] = (zeros, zeros)
    return shared


def _owner_of_cache(config: ModelConfig, index: int) -> int:
    """The layer whose cache the layer `index` reads: itself, unless it shares an earlier one's."""
    name = _shared_name(config.layers[index])
    for earlier in reversed(range(index + 1)):
        layer = config.layers[earlier]
        reads_shared = isinstance(layer.mixer, Attention) and layer.mixer.reads_shared
        if _shared_name(layer) == name and not reads_shared:
            return earlier
    raise AssertionError("The configuration has been checked for that.")
