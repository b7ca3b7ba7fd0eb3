"""Recognising PyTorch's own code, and replacing it reversibly. Nothing here imports torch."""
