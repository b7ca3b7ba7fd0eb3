"""Compiled walks over pytrees."""
