"""Fast operations on torch.fx graphs and modules, whether the switch is on or off."""
