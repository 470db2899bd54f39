"""Finds the phrases that became more or less common. docs/investigate.md has the method."""
