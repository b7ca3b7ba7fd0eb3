"""What PyTorch's operators, functions, methods and stock modules do to their arguments."""
