"""Programs: what the engine plays. No JAX."""
