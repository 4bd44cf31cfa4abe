"""The environments that `--env` names. Each is a function that returns an `Environment`."""
