"""The two attentions as Pallas kernels, for TPUs and GPUs."""
