"""What stands in for a final tool's pydantic model when only its JSON is left, in a journal."""

SAVED_MODEL = object()
