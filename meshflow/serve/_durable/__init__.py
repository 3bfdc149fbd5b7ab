"""Served runs that have a journal, and so outlive their process."""
