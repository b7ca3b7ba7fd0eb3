"""The sweeps over a graph that torch.export makes after it has traced."""
