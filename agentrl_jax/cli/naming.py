"""Rewrites the library's messages for the command line."""

import re

_SETTING = re.compile(r"`([a-z][a-z0-9_]*)(=[^`]*)?`")
# Each command adds its flags when it is imported. These are flags of `train` that the other
# commands' messages mention, such as the advice to keep the best checkpoint.
_flag_names = {"eval_every", "keep_best", "lora_alpha", "lora_rank"}


def add_flag_names(names: set[str]) -> None:
    _flag_names.update(names)


def with_flags(message: str) -> str:
    """The library writes a setting as `name` or `name=value`. Here that is --name=value."""

    def as_flag(setting: re.Match) -> str:
        if setting[1] not in _flag_names:
            return setting[0]
        return f"--{setting[1]}{setting[2] or ''}"

    return _SETTING.sub(as_flag, message)
