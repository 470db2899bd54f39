"""Rows of any layout as one table of samples, and that table's statistics. No files are touched."""
