"""What PyTorch's operators do, and how the shared passes evaluate and store their values."""

from fastfx.torch.dialect.dialect import TorchDialect

__all__ = ["TorchDialect"]
