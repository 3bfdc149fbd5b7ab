"""Agents, and the ways of putting them together. Each is a thin layer on the engine."""
