"""Reading the file that `--file` names."""

from __future__ import annotations

import os
from pathlib import Path

from meshflow._data.files import File


def read_file(text: str) -> File:
    """Raises `ValueError`, with the path and what is wrong with it."""
    path = os.path.expanduser(text)
    if not os.path.lexists(path):  # a name may really begin or end with a space
        path = os.path.expanduser(text.strip())
    if not path:
        raise ValueError("must not be blank")
    try:
        file = File.from_path(Path(path).absolute())
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot send {path!r}: {error}") from None
    if file.media_type == "application/octet-stream":
        raise ValueError(
            f"cannot send {path!r}: its suffix tells no known type; give an image, a PDF or a text"
        )
    return file
