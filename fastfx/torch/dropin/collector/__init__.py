"""Fewer full garbage collections during an export or a compile."""
