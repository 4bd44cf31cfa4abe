"""Indexes on disk, and the server that searches them."""
