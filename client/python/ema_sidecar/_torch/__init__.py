"""Reads and writes PyTorch's models, optimizers and tensors. It knows of no daemon."""
