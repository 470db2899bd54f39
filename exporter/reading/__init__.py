"""Turns one file into tables of samples, in a worker process."""
