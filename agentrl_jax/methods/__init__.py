"""Named presets, and the functions that their settings choose."""
