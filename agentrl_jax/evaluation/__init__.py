"""Scoring a model on tasks."""
