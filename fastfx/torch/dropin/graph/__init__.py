"""Compiled methods for torch.fx's Node and Graph."""
