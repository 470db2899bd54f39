"""Finds the dumps, has workers read them, and hands their rows to the ledger."""
