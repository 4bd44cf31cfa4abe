"""The error that means "the user can fix this"."""


class UsageError(ValueError):
    """A bad flag, file or folder. The message names the cause and the fix."""
