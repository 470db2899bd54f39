"""Finds dumps, notices changes, and has them read."""
