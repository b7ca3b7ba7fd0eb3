"""What each Python call costs the interpreter while PyTorch traces."""
