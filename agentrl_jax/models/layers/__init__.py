"""The computations that a decoder is made of. None of them knows a model family."""
