"""Compiled proxy, functional and torch function modes: the layers around each traced operator."""
