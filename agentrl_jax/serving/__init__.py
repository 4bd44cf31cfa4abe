"""Playing episodes with a model that a server runs. No JAX."""
