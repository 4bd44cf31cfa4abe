"""Gemma 4's text model.

Its full layers have larger heads. Depending on its size, its last layers reuse earlier keys and
values, each layer has an embedding of its own, or experts run beside the MLP.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models.description import Attention, Ends, Experts, Layer, Mlp
from agentrl_jax.models.families.family import (
    FULL,
    SLIDING,
    Settings,
    attention,
    every_nth_full,
)
from agentrl_jax.models.families.gemma import GEMMA3, NORMS

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig

_OF_FULL_LAYERS = {
    "head_dim": "global_head_dim",
    "num_key_value_heads": "num_global_key_value_heads",
}


def _layer(config: ModelConfig, index: int) -> Layer:
    shared_layers = config.setting("num_kv_shared_layers")
    reads_shared = index >= config.num_hidden_layers - shared_layers
    mixer = attention(config, index, scale=1.0, normed="head", norms_values=True)
    if not mixer.window:
        mixer = _widened(config, mixer)
    if shared_layers:
        name = SLIDING if mixer.window else FULL
        mixer = dataclasses.replace(mixer, shared_as=name, reads_shared=reads_shared)

    is_doubled = reads_shared and config.setting("use_double_wide_mlp")
    dense = Mlp(config.intermediate_size * (2 if is_doubled else 1))
    mlp = _experts(config, dense) if config.setting("enable_moe_block") else dense
    own_input_size = config.setting("hidden_size_per_layer_input")
    return Layer(mixer, mlp, NORMS, own_input_size=own_input_size, scales_output=True)


def _widened(config: ModelConfig, mixer: Attention) -> Attention:
    mixer = dataclasses.replace(mixer, head_size=config.setting("global_head_dim"))
    if not config.setting("attention_k_eq_v"):
        return mixer
    kv_heads = config.setting("num_global_key_value_heads") or mixer.kv_heads
    return dataclasses.replace(mixer, kv_heads=kv_heads, keys_are_values=True)


def _experts(config: ModelConfig, beside: Mlp) -> Experts:
    return Experts(
        count=config.setting("num_experts"),
        active=config.setting("top_k_experts"),
        size=config.setting("moe_intermediate_size"),
        beside=beside,
    )


def _ends(config: ModelConfig) -> Ends:
    return Ends(config.hidden_size**0.5, logit_cap=config.setting("final_logit_softcapping"))


def _respell(given: Settings) -> Settings:
    settings = dict(given)
    if settings.get("use_bidirectional_attention") == "vision":  # Text stays causal.
        del settings["use_bidirectional_attention"]
    usual = every_nth_full(settings["num_hidden_layers"], 6, SLIDING)
    settings["layer_types"] = [*settings.get("layer_types", usual)[:-1], FULL]
    vocabulary = settings.setdefault("vocab_size_per_layer_input", 262144)
    if settings.get("hidden_size_per_layer_input", 256) and vocabulary != settings["vocab_size"]:
        raise UsageError("A vocab_size_per_layer_input other than vocab_size is not supported.")
    if "per_layer_config" in settings:
        settings |= _of_full_layers(settings)
    return settings


def _of_full_layers(settings: Settings) -> Settings:
    """transformers saves the sizes of the full layers' heads once for each layer."""
    by_layer = {int(index): sizes for index, sizes in settings["per_layer_config"].items()}
    full = [index for index, kind in enumerate(settings["layer_types"]) if kind == FULL]
    sizes = by_layer.get(full[0], {})
    is_uniform = by_layer == (dict.fromkeys(full, sizes) if sizes else {})
    allowed = _OF_FULL_LAYERS if settings.get("attention_k_eq_v") else ["head_dim"]
    if not is_uniform or not set(sizes) <= set(allowed):
        raise UsageError("per_layer_config may only give all full layers the same heads.")
    return {ours: sizes.get(theirs, settings[theirs]) for theirs, ours in _OF_FULL_LAYERS.items()}


GEMMA4 = dataclasses.replace(
    GEMMA3,
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    layer=_layer,
    ends=_ends,
    norms_add_one=False,
    defaults={
        **GEMMA3.defaults,
        "vocab_size": 262144,
        "query_pre_attn_scalar": None,
        "sliding_window": 512,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    },
    own={
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "enable_moe_block": False,
        "num_experts": None,
        "top_k_experts": None,
        "moe_intermediate_size": None,
        "final_logit_softcapping": None,
    },
    respell=_respell,
    is_in_transformers_4=False,
    multimodal_type="gemma4",
    tensor_names={
        "router": "router.proj.weight",
        "experts_gate_up": "experts.gate_up_proj",
        "experts_down": "experts.down_proj",
    },
    unused_tensors=r".*\.self_attn\.[kv]_(proj|norm)\.weight",  # Of the layers that reuse them.
)
