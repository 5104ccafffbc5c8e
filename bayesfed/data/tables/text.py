"""When two spellings are the same name or label, and how users' text is shown."""

import re
import unicodedata
from collections.abc import Iterable

PLAIN_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_PLAIN_NUMBER = re.compile(PLAIN_NUMBER)
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\u200e\u200f\ufeff]")
_PUNCTUATION = str.maketrans("−–—‘’“”", "---''\"\"")


def tidy(text: str) -> str:
    """Remove the differences that a reader of the spreadsheet cannot see."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def fold(text: str) -> str:
    """Also remove case, full-width forms and typographic punctuation."""
    return unicodedata.normalize("NFKC", tidy(text)).translate(_PUNCTUATION).casefold()


def name_key(name: str) -> str:
    """Make `Blood Pressure`, `blood_pressure` and `BloodPressure` one column."""
    return re.sub(r"[ _]|(?<=\w)-(?=\w)", "", fold(name))


def label_key(label: str) -> str:
    """Make `Yes`, ` yes` and `YES.` one label, and `4` and `4.0` another."""
    key = fold(label)
    number = plain_number(key)
    if number is not None:
        return number_label(number)
    return re.sub(r"(?<=[^\d.])\.$", "", key)


def label_order(label: str) -> tuple[bool, float, str]:
    """Sort numbers by value, then words by alphabet."""
    key = label_key(label)
    number = plain_number(key)
    return number is None, number or 0.0, key


def plain_number(text: str) -> float | None:
    return float(text) if _PLAIN_NUMBER.fullmatch(text) else None


def number_label(number: float) -> str:
    return repr(float(number) + 0.0).removesuffix(".0")


def quoted(text: str) -> str:
    """Show a cell or a name in a message, short and with no control characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(texts: Iterable[str], most: int = 8) -> str:
    items = list(texts)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(quoted, items[:most])) + more


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def csv_text(value: str) -> str:
    """Keep a spreadsheet from running `value` as a formula. Plain numbers are left alone."""
    risky = value.startswith(("\t", "\r", "\n")) or fold(value).startswith(("=", "+", "-", "@"))
    return "'" + value if risky and plain_number(value) is None else value
