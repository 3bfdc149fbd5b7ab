"""A recording as a server may send it."""

from __future__ import annotations

from typing import Any

from meshflow._data.marks import changes_what_is_shown, only_marks
from meshflow._recordings.document import Document


def for_clients(document: Document) -> dict[str, Any] | None:
    """Returns it without providers' opaque data, or `None` if it has what readers may not see."""
    data = document.data
    if any(node["entries"]["node"].keys() & {"shows", "in_step"} for node in data["nodes"]):
        return None
    hidden: list[bool] = []

    def cleaned(saved: Any, within: str = "") -> Any:
        if isinstance(saved, list):
            return [cleaned(each, within) for each in saved]
        if not isinstance(saved, dict):
            return saved
        copy = {key: cleaned(value, key) for key, value in saved.items()}
        is_ours = "role" in saved or within == "tool_calls"  # not a user's value
        if is_ours and isinstance(saved.get("opaque"), dict):
            hidden.append(changes_what_is_shown(saved["opaque"]))
            copy["opaque"] = only_marks(saved["opaque"])
        return copy

    served: dict[str, Any] = cleaned(data)
    return None if any(hidden) else served
