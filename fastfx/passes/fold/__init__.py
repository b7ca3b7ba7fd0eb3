"""The constant folding engine, which serves every dialect."""
