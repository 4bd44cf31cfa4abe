"""From run folders to pictures and tables. It imports no JAX."""
