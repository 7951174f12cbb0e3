"""The PyTorch modules that users hold."""
