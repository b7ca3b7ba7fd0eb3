"""Faster lowering with ExecuTorch. Its parts wait until the program imports it."""
