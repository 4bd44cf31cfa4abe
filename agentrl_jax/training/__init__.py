"""The update, the training loops, evaluation and checkpoints."""
