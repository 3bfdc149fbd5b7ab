"""Requests and responses: who may ask, what they send, and what they are shown."""
