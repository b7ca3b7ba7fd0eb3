"""Make torch.fx itself run on fastfx. Importing this package imports no torch and changes nothing.

`parts/` declares what is replaced, `switch` turns it on and off, and the compiled replacements
stand beside them, each in a module named after the torch module that it serves.
"""

from fastfx.torch.dropin.switch import Status, install, status, uninstall

__all__ = ["Status", "install", "status", "uninstall"]
