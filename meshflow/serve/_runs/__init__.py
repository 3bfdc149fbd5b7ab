"""Served runs: running them, keeping their logs, and reading those logs."""
