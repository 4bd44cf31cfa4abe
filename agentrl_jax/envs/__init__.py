"""Environments, the rules of an episode, the tool executor and rewards. No JAX."""
