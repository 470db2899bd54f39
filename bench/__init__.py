"""Benchmarks, comparisons and fuzzers. None of them is part of the installed package."""
