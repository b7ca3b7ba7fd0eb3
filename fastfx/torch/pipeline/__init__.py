"""The steps of a PyTorch fold, which every entry point shares."""
