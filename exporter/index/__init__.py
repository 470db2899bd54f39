"""The SQLite index: what was read, and where its text lies. See docs/operations.md."""
