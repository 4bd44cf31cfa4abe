"""Finding a Hugging Face folder, and its configuration files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.paths import expanded
from agentrl_jax.models.config import ModelConfig


def find_folder(name: str, setting: str = "model", *, with_weights: bool = True) -> Path:
    """A local folder, or a download from the hub. Without a network, an earlier download serves.

    Args:
      name: a folder, or a name on the hub.
      setting: the setting that gave the name, for messages.
      with_weights: False downloads only the configuration and the tokenizer.
    """
    folder = expanded(name)
    if folder.is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UsageError(f"`{setting}={name}` is neither a folder nor a name on the hub.")
    import huggingface_hub.errors

    patterns = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
    if with_weights:
        patterns += ["model*.safetensors", "adapter_model.safetensors"]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except huggingface_hub.errors.GatedRepoError:
        raise UsageError(
            f"`{setting}={name}` is gated. Accept its terms on the hub, and run `hf auth login`."
        ) from None
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"`{setting}={name}` is no folder, and the hub said: {reason}") from error


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        return ModelConfig.from_hf(json.loads(path.read_bytes()))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"Cannot use {path}: {error}") from error


def has_images(name: str) -> bool:
    """Whether a run's base model also reads images, so that the run has only its text part."""
    try:
        folder = find_folder(name, with_weights=False)
    except UsageError as error:
        raise UsageError(f"The base model, {error}") from error
    return "text_config" in json.loads((folder / "config.json").read_bytes())


def config_files(config: ModelConfig, token_ids: Mapping[str, Any], dtype: str) -> dict[str, str]:
    """The texts of `config.json` and `generation_config.json`, which both name the tokens."""
    tokens = {"bos_token_id": None, "pad_token_id": None, **token_ids}
    files = {"config.json": config.to_hf(dtype) | tokens, "generation_config.json": tokens}
    return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}
