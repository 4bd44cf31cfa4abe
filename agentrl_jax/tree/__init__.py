"""The tree of turns, its rows and its packing."""
