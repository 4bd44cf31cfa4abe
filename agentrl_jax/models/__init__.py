"""The Flax decoder, its two attentions, and Hugging Face folders."""
