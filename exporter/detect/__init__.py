"""Decides, step by step, whether a run has changed for the worse. See docs/detector.md."""
