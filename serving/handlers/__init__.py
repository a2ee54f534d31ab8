"""What other hosts import to serve a model: TorchServe, and the Python back end of Triton Inference Server."""
