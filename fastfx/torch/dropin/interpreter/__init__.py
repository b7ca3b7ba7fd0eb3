"""A compiled loop for torch.fx's Interpreter."""
