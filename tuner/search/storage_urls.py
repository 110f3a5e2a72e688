"""Keeping the secrets of a `--storage` URL out of messages.

The URL is not parsed, because errors tend to quote one when it is malformed.
"""

from __future__ import annotations

import re
from urllib.parse import quote, quote_plus, unquote, unquote_plus

# What lies between the user and the last "@". A user with no password may be a token.
_LOGIN = re.compile(r"^(?:[\w+]+:/*)?[^:@/]*:(.+)@|^[\w+]+://([^:@/]{20,})@", re.DOTALL)
# With its "@host" left out, a password stands where a port would.
_PORT = re.compile(r"^[\w+]+://[^/?]*:(?!\d*(?:[/?]|$))([^/?:@\]]+)(?:[/?]|$)")
# In a query, or in a connection string of ODBC's or libpq's, where a value may be quoted.
_SETTING = re.compile(
    r"(?:pass|pwd|secret|token|key|credential|auth|sig)[\w.-]*\s*=\s*"
    r"""(?=(\{(?:[^}]|\}\})*|'(?:[^'\\]|\\.)*|"[^"]*)|)(?=([^&]*))(?=([^;]*))([^&;\s]*)""",
    re.IGNORECASE | re.DOTALL,
)


def shown_url(url: str) -> str:
    """Enough to tell which storage it is: no password, and no settings, known to us or not."""
    return re.sub(r"([?;=]).*", r"\1...", hide_passwords(url, url), flags=re.DOTALL)


def hide_passwords(text: str, url: str) -> str:
    secrets, login = set(_PORT.findall(url)), _LOGIN.match(url)
    for password in filter(None, login.groups() if login else ()):
        # What follows a bare "@" in a password is taken for the host, its port and so on.
        tail = password.partition("@")[2]
        secrets |= {password, *(part for part in (tail, *re.split("[@:/?]", tail)) if part[1:])}
    for spelling in (url, unquote(url), unquote_plus(url)):
        for values in _SETTING.findall(spelling):
            secrets |= {value.lstrip("{'\"") for value in values}
    forms = {
        form
        for secret in secrets
        for plain in (secret, unquote(secret), unquote_plus(secret))
        for form in (plain, quote(plain, safe=""), quote_plus(plain), repr(plain)[1:-1])
        if form.strip()
    }
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "***")
    return text
