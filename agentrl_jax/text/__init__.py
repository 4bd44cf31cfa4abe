"""Tokenizers, chat templates and tool-call protocols. No JAX."""
