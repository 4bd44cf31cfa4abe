"""Methods: named presets, the blocks that their settings choose, and the stages of a step."""
