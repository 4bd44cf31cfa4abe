"""The environments that have a name. Each is a function that returns an `Environment`."""
