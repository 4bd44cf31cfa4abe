"""The objective, and the update that minimises it."""
