"""The parts of a step in which methods differ, beside growth, credit and objective."""
