"""Compiled node creation for torch.fx's Proxy and Tracer."""
