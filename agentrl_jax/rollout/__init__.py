"""Compiled prefill and decode, and the host loop that grows trees with them."""
