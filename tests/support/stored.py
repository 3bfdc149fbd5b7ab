"""Comparing what was stored with what a later release makes of it."""


def survives(stored, loaded):
    """Whether every stored key has its value in `loaded`, at any depth. New keys are allowed."""
    if type(stored) is not type(loaded):
        return False
    if isinstance(stored, dict):
        return all(key in loaded and survives(value, loaded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(survives, stored, loaded))
    return stored == loaded
