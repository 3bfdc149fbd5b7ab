"""Verdicts that are no plain yes or no, and the words that only seem to be a denial's reason."""

from __future__ import annotations

import re
import unicodedata

WITHDRAWAL = {"withdrawn": True}
"""A call gets this in place of a verdict, if a message to its run comes first."""

_ASSENT = re.compile(
    r"(?:(?:y|ye[sap]h?|yup|ok(?:ay)?|k|sure|fine|true|1|lgtm|al(?:l )?right|of course|absolutely"
    r"|certainly|definitely|(?:sounds |looks )?good|do|go(?: ahead| on| for)?|proceed|continue"
    r"|(?:i )?(?:approved?|agreed?|confirm(?:ed)?|accept(?:ed)?|allow(?:ed)?|granted)"
    r"|please|thanks|thank you"
    r"|ja|oui|si|sim|tak|да|是的?|好的?|同意|可以|确认|はい|네|예|نعم|हा|👍|✅|✔|👌)"
    r"(?: it| this| that)?(?: |$))+"
)
_LONGEST = 60


def is_assent(text: str) -> bool:
    """Whether `text` only says yes, in any letter case and with any punctuation or accents."""
    if len(text := text.strip().casefold()) > _LONGEST or "-1" in text:
        return False
    text = unicodedata.normalize("NFC", "".join(map(_bare, unicodedata.normalize("NFD", text))))
    return _ASSENT.fullmatch(" ".join(text.split())) is not None


def _bare(character: str) -> str:
    kind = unicodedata.category(character)
    return "" if kind == "Mn" else " " if kind[0] in "PC" or kind in ("Sk", "Sm") else character


def check_verdict(verdict: object) -> None:
    """A text denies a call, which whoever writes a bare yes does not mean."""
    if isinstance(verdict, str) and is_assent(verdict):
        raise ValueError(
            f"a text is the reason for a denial, and {verdict!r} reads as an approval; "
            "give true to allow the call, or false to deny it"
        )


def denial(reason: object) -> str | bool:
    """The verdict of someone who has said no beyond doubt, whatever their `reason` says."""
    return reason if isinstance(reason, str) and reason.strip() and not is_assent(reason) else False
