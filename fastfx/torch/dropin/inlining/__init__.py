"""Showing Dynamo the Python code of functions that the drop-in has redirected."""
