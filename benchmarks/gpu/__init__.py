"""The check on a real card: the GPU tests, then each kernel against PyTorch."""
