"""Whether a recipe fits some hardware, found out without that hardware."""
