"""An image, a PDF or a text that goes with a message."""

from __future__ import annotations

import base64
import contextlib
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from meshflow._util import checks
from meshflow._util.surrogates import fix_surrogates

MAX_FILE_BYTES = 50 * 2**20
PDF = "application/pdf"
COMMON_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""Those that every protocol carries."""

UNKNOWN_TYPE = "application/octet-stream"

# Browsers on Windows call a CSV an Excel file, and all of them call TypeScript a video.
_VAGUE_TYPES = ("", UNKNOWN_TYPE, "application/vnd.ms-excel", "video/mp2t")
_MAYBE_TEXT = ("application/x-", "message/")  # such as a script, or an e-mail
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/heic": rb"....ftyp(hei[cxms]|hev[cx])",
    "image/avif": rb"....ftypavi[fs]",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/bmp": rb"BM....\0{4}",
    PDF: rb"%PDF-",
}
_NEWER_TYPES = {
    ".jfif": "image/jpeg",
    ".md": "text/markdown",
    ".toml": "application/toml",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}

_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/[a-z0-9][a-z0-9!#$&^_.+-]{0,126}")
_TEXT_TYPE = re.compile(
    r"text/.*|.*\+(json|xml|yaml)"
    r"|application/(x-)?(json|jsonl|ndjson|xml|yaml|toml|javascript|sql|sh|tex|latex)"
)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^\x00-\x1f\x7f]+")
_DATA_URL = re.compile(r"data:([^,]{0,500}?)(;\s*base64)?,", re.IGNORECASE)


class UnusableFile(ValueError):
    """A file's content is at fault, and not the form in which it was given."""


class File:
    """An image, a PDF or a text, for a task, a message or a tool's result. It cannot be changed.

    Args:
        data: Its bytes, 50 MiB at most. Those of a text must be UTF-8.
        media_type: Such as `image/png`, `application/pdf` or `text/csv`.
        name: What the model and your logs call it.
    """

    # Not an attrs class: JSON encoders would write the bytes of one into chunks and prompts.
    __slots__ = ("_data", "_media_type", "_name", "_url")

    def __init__(self, data: bytes, media_type: str, *, name: str = "") -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(
                f"a file's data must be bytes, not {type(data).__name__}; "
                "for a path or a URL, use File.from_path or File.from_url"
            )
        self._label(media_type, name)
        self._data, self._url = bytes(data), ""
        if len(self._data) > MAX_FILE_BYTES:
            raise UnusableFile(f"{mention(self)} is larger than {MAX_FILE_BYTES >> 20} MiB")
        if is_text(self):
            text_of(self)
        elif not self._data:
            raise UnusableFile(f"{mention(self)} is empty")

    def _label(self, media_type: str, name: str) -> None:
        self._name = fix_surrogates(checks.instance("a file's name", name, str))
        plain = _essence(checks.instance("media_type", media_type, str))
        if not _MEDIA_TYPE.fullmatch(plain):
            raise ValueError(f"media_type must be like 'image/png', not {media_type[:100]!r}")
        self._media_type = "image/jpeg" if plain == "image/jpg" else plain

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> File:
        """Read a file. Its suffix gives its type, or else its bytes do, or else it is text."""
        path = Path(path).expanduser()
        media_type = type_by_suffix(path.name)
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        return cls(data, media_type or _type_by_signature(data) or "text/plain", name=path.name)

    @classmethod
    def from_url(cls, url: str, media_type: str) -> File:
        """A file that the provider fetches. meshflow never does, but it decodes a `data:` URL."""
        return cls._at(url, media_type, "")

    @classmethod
    def _at(cls, url: str, media_type: str, name: str) -> File:
        url = checks.instance("url", url, str).strip()
        if match := _DATA_URL.match(url):
            data = unquote_to_bytes(url[match.end() :])
            return cls(_decoded(data) if match[2] else data, media_type or match[1], name=name)
        if not _URL.fullmatch(url):
            raise ValueError("a file's url must be like 'https://host/path'; or use File.from_path")
        file = cls.__new__(cls)
        file._label(media_type, name or PurePosixPath(unquote(urlsplit(url).path)).name)
        file._data, file._url = b"", url
        return file

    @property
    def data(self) -> bytes:
        """Empty for a file that has a `url`."""
        return self._data

    @property
    def url(self) -> str:
        """Empty unless it was made by `from_url`."""
        return self._url

    @property
    def media_type(self) -> str:
        return self._media_type

    @property
    def name(self) -> str:
        return self._name

    def to_dict(self) -> dict[str, str]:
        """The stored form, which every later release reads."""
        source = {"url": self._url} if self._url else {"data": as_base64(self)}
        return {"media_type": self._media_type, "name": self._name, **source}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> File:
        """Read what `to_dict` wrote: `media_type`, `name`, and either base64 `data` or `url`."""
        if not isinstance(data, Mapping) or data.get("media_type") is None:
            raise ValueError("a stored File must be a dict with the key 'media_type'")
        name, encoded, url = data.get("name") or "", data.get("data"), data.get("url")
        if url and not encoded:
            return cls._at(url, data["media_type"], name)
        if url or encoded is None:
            raise ValueError("a stored File must have either the key 'data' or the key 'url'")
        content = _decoded(checks.instance("a file's data", encoded, str).encode(errors="replace"))
        return cls(content, data["media_type"], name=name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_dict, (self.to_dict(),)

    def __deepcopy__(self, memo: object) -> File:
        return self

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, File) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self._media_type, self._name, self._url, self._data

    def __repr__(self) -> str:
        size = "at a URL" if self._url else f"{len(self._data):,} bytes"  # a URL may hold a token
        return f"<File {self._name!r}, {self._media_type}, {size}>"


def _essence(media_type: str) -> str:
    """`text/csv` for `Text/CSV; charset=utf-8`."""
    return media_type.partition(";")[0].strip().lower()


def _decoded(encoded: bytes) -> bytes:
    try:
        return base64.b64decode(b"".join(encoded.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"a file's data must be base64: {error}") from None


def is_data_url(url: str) -> bool:
    return _DATA_URL.match(url.strip()) is not None


def type_by_suffix(name: str) -> str | None:
    return _types().get(PurePosixPath(name).suffix.lower())


def likeliest_type(stated: str | None, name: str) -> str:
    """`stated`, unless it is missing or vague. Then the suffix of `name` may give a type."""
    plain = _essence(stated) if isinstance(stated, str) else stated
    return type_by_suffix(name) or UNKNOWN_TYPE if not stated or plain in _VAGUE_TYPES else stated


def _type_by_signature(data: bytes) -> str | None:
    found = (kind for kind, start in _SIGNATURES.items() if re.match(start, data[:16], re.DOTALL))
    return next(found, None)


def identified(file: File) -> File:
    """`file` with the type that its bytes have. One of no known type is a text, if it can be."""
    if file.url or is_text(file):
        return file
    if kind := _type_by_signature(file.data):
        return file if kind == file.media_type else File(file.data, kind, name=file.name)
    may_be_text = file.media_type in _VAGUE_TYPES or file.media_type.startswith(_MAYBE_TEXT)
    if may_be_text and b"\0" not in file.data:
        with contextlib.suppress(UnusableFile):
            return File(file.data, "text/plain", name=file.name)
    return file


@functools.cache
def _types() -> dict[str, str]:
    """Python's own table, since that of the system differs from one machine to the next."""
    import mimetypes

    common, standard = mimetypes.MimeTypes().types_map
    return common | standard | _NEWER_TYPES


def checked_files(files: Iterable[File]) -> tuple[File, ...]:
    return () if files == () else checks.each("files", files, File)


def mention(file: File) -> str:
    """How an error refers to `file`."""
    name = f" {file.name[:100]!r}" if file.name else ""
    return f"the file{name} ({file.media_type})"


def summary(file: File) -> dict[str, Any]:
    """All that a chunk or a span may say of `file`. The size of one at a URL is not known."""
    size = None if file.url else len(file.data)
    return {"name": file.name, "media_type": file.media_type, "size": size}


def is_text(file: File) -> bool:
    return _TEXT_TYPE.fullmatch(file.media_type) is not None


def has_text(file: File) -> bool:
    """Whether `text_of` can read it, and so a prompt can hold it."""
    return is_text(file) and not file.url


def text_of(file: File) -> str:
    try:
        return file.data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"is not UTF-8 text, at byte {error.start}; if it is a text, save it as UTF-8"
        raise UnusableFile(f"{mention(file)} {cause}") from None


def as_base64(file: File) -> str:
    return base64.b64encode(file.data).decode()
