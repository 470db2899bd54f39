"""Reads one sample's text and its companions from the dumps, on demand."""
