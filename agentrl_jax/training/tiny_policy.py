"""An untrained model for the `lookup` world, with a SentencePiece tokenizer trained on it."""

import io
import json
import random
from pathlib import Path

import jax

from agentrl_jax.envs.builtin.lookup import POOLS, WORDS, demonstrate, lookup_task, page
from agentrl_jax.models import huggingface, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import init_params
from agentrl_jax.text.chat import Chat

_TAGS = ("think", "search", "result", "answer")
_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ message.content + eos_token }}"
    "{% else %}{{ bos_token + message.content }}{% endif %}"
    "{% endfor %}"
)


def write_tiny_policy(folder: Path, seed: int, context: int = 160) -> None:
    """Writes a Hugging Face folder with a decoder of two layers, 64 wide."""
    import sentencepiece

    # Names and tags are one token each, so that copying a name is one step.
    words = [*WORDS, *POOLS, "\\boxed{", *(f"<{end}{tag}>" for tag in _TAGS for end in ("", "/"))]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(_transcript(f"tokenizer/{i}") for i in range(200)),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=128,
        hard_vocab_limit=False,
        user_defined_symbols=[*words, "\n"],
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    config = ModelConfig(
        vocab_size=-(-tokenizer.get_piece_size() // 8) * 8,  # So that `tensor` can split it.
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        max_position_embeddings=context,
        tie_word_embeddings=True,
        initializer_range=0.06,  # At the usual 0.02, it takes longer to learn to copy.
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(special, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    for name, text in huggingface.config_files(
        config, Chat.load(folder).token_ids, "float32"
    ).items():
        (folder / name).write_text(text)
    params = jax.device_get(init_params(config, jax.random.key(seed)))
    tensors.write(folder, tensors.named(params), "float32")


def _transcript(world: str) -> str:
    text = (task := lookup_task(world)).question
    for move in demonstrate(task, random.Random(world)):
        text += f"<think>{move.thought}</think>"
        if query := move.arguments.get("query"):
            text += f"<search>{query}</search> {page(task, query)}"
        else:
            text += f"<answer>\\boxed{{{move.answer}}}</answer>"
    return f"{text} {page(task, '')}"
