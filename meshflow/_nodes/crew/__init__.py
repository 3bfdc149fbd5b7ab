"""Crews and their tasks."""
