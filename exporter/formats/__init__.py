"""One file for each file format. Formats know nothing of trainers."""
