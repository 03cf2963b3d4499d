"""Keeps a peer's text from steering a terminal, in errors and in the log."""

import logging
import re

# Control characters other than tab and newline, those that turn the direction of text, and lone
# surrogates, which an encoder may write as any byte.
_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """A peer's text, with every character spelt out that could steer a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _make_printable(record: logging.LogRecord) -> bool:
    """Log lines quote peers too."""
    if (safe := printable(text := record.getMessage())) != text:
        record.msg, record.args = safe, ()
    if record.exc_info and not record.exc_text:
        record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
    return True


logging.getLogger("nexus_trio").addFilter(_make_printable)
