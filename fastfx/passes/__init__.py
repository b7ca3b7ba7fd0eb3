"""Passes over fastfx and torch.fx graphs."""
