"""Tools, and what runs them. No JAX."""
