"""Compiled construction of torch.fx's GraphModule."""
