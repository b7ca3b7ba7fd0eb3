"""Compiled versions of the passes that torch.fx ships."""
