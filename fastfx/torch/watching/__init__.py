"""Noticing that something a fold relied on has changed."""
