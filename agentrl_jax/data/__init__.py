"""Files to tasks, documents and conversations. No JAX."""
