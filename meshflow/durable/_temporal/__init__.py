"""The parts of `TemporalQueue`. They run on asyncio, which Temporal's SDK needs."""
