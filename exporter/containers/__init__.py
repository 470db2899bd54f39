"""Readers for the file formats that hold dumps. They know nothing of trainers."""
