"""A run folder's flags, metrics and trees. No JAX."""
