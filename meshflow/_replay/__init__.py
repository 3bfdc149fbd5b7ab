"""Saving a run as it goes, and taking what is saved in its next attempt."""
