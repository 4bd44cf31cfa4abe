"""Errors, settings and users' code: what every other package needs. No JAX."""
