"""Measurements. Run them from the repository root: see docs/performance.md."""
