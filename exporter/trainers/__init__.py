"""One file for each trainer. See docs/trainers.md."""
