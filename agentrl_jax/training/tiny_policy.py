"""An untrained model for the lookup world, with a SentencePiece tokenizer trained on it."""

import io
import json
import math
import random
import string
from collections.abc import Sequence
from pathlib import Path

import jax

from agentrl_jax.envs.builtin.lookup import POOLS, WORDS, demonstrate, lookup_task, page
from agentrl_jax.models import huggingface, naming, tensors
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


def write_tiny_policy(
    folder: Path, seed: int, context: int = 160, words: Sequence[str] = ()
) -> None:
    """Writes a Hugging Face folder with a decoder of two layers, 64 wide.

    With `words`, each of those is a token too, and so is every printable character of ASCII.
    """
    folder.mkdir(parents=True, exist_ok=True)
    tokens = _write_tokenizer(folder, words)
    config = ModelConfig(
        vocab_size=math.ceil(tokens / 8) * 8,  # So that the mesh's tensor axis can split it.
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
    token_ids = Chat.load(folder).token_ids
    for name, text in huggingface.config_files(config, token_ids, "float32").items():
        (folder / name).write_text(text)
    params = jax.device_get(init_params(config, jax.random.key(seed)))
    tensors.write(folder, naming.named(params, config), "float32")


def _write_tokenizer(folder: Path, words: Sequence[str]) -> int:
    """Trains it, and returns the number of its tokens."""
    import sentencepiece

    # Names and tags are one token each, so that copying a name is one step.
    whole_tokens = [*WORDS, *POOLS, "\\boxed{"]
    for tag in _TAGS:
        whole_tokens += [f"<{tag}>", f"</{tag}>"]
    characters = string.digits + string.ascii_letters + string.punctuation if words else ""
    more = [word for word in dict.fromkeys([*words, *characters]) if word not in whole_tokens]
    whole_tokens += more
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(_transcript(f"tokenizer/{i}") for i in range(200)),
        model_writer=model,
        model_type="bpe",
        vocab_size=128 + len(more),
        hard_vocab_limit=False,
        user_defined_symbols=[*whole_tokens, "\n"],
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(special, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).get_piece_size()


def _transcript(world: str) -> str:
    """A demonstration, and the page of a failed search."""
    task = lookup_task(world)
    text = task.question
    for move in demonstrate(task, random.Random(world)):
        text += f"<think>{move.thought}</think>"
        query = move.arguments.get("query")
        if query:
            text += f"<search>{query}</search> {page(task, query)}"
        else:
            text += f"<answer>\\boxed{{{move.answer}}}</answer>"
    return f"{text} {page(task, '')}"
