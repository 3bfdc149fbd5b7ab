"""Telling the reason for a denial from a word that was meant to approve."""

from __future__ import annotations

import re

_ASSENT = re.compile(
    r"(?:(?:y|ye[sap]h?|yup|ok(?:ay)?|k|sure|fine|true|1|lgtm|please|do it|go(?: ahead)?|proceed"
    r"|continue|(?:i )?(?:approved?|agreed?|confirm(?:ed)?|accept(?:ed)?|allow(?:ed)?|granted)"
    r"|ja|oui|s[ií]|sim|tak|да|是的?|好的?|同意|はい|네|예|نعم|हाँ|👍|✅)(?: |$))+"
)
_LONGEST = 40


def is_assent(text: str) -> bool:
    """Whether `text` only says yes, in any letter case and with any punctuation."""
    words = " ".join(re.sub(r"[.,!\"'。\uff01\ufeff]", " ", text).casefold().split())
    return len(words) <= _LONGEST and _ASSENT.fullmatch(words) is not None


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
