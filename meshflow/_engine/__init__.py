"""Runs nodes in task groups and delivers their chunks. It makes no model calls."""
