"""What was seen in which file, and the history of each run that follows from it."""
