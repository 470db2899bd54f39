"""Finds the phrases that became more or less common. docs/quality.md has the method."""
