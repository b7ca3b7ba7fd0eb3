"""Make torch.fx itself run on fastfx. Importing this package imports no torch and changes nothing.

Each subpackage holds compiled replacements, and declares in `parts.py` what they replace. `switch`
turns them on and off.
"""

from fastfx.torch.dropin.state import Status
from fastfx.torch.dropin.switch import install, status, uninstall

__all__ = ["Status", "install", "status", "uninstall"]
