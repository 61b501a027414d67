"""Keeps credentials out of messages, reprs and names."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

# A password may hold a slash; what follows a host's colon is a port.
_USER = re.compile(r"(?<=://)(?:[^/\s:\[]*:(?!:|\d*(?:/|::))\S*@|[^/\s]*@)")
_QUERY = re.compile(r"\?(?:(?!::)[^\s'\"])+")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|credential|sas|cookie|headers|connection_string", re.I)
# The parameter that identifies a signed URL of Amazon's, Google's or Azure's, and all that belong to its signature.
_SIGNATURES = {
    "X-Amz-Signature": "X-Amz-(Algorithm|Credential|Date|Expires|SignedHeaders|Signature|Security-Token)",
    "X-Goog-Signature": "X-Goog-(Algorithm|Credential|Date|Expires|SignedHeaders|Signature)",
    "Key-Pair-Id": "Key-Pair-Id|Policy|Expires|Signature",
    "sv": "sig|sv|ss|srt|sr|sp|st|se|sip|spr|si|sdd|skoid|sktid|skt|ske|sks|skv",
}


def unsigned(query: str) -> list[str]:
    """Return the parameters that stay when a URL is signed anew."""
    parameters = [(text.partition("=")[0], text) for text in query.split("&") if text]
    names = {name for name, _ in parameters}
    is_signed = any(name == "sig" or name.endswith("Signature") for name in names)
    patterns = [pattern for name, pattern in _SIGNATURES.items() if is_signed and name in names]
    return [text for name, text in parameters if not any(re.fullmatch(pattern, name) for pattern in patterns)]


def public(text: str) -> str:
    """Remove the user, password and query of any URL in the text."""
    return _QUERY.sub("", _USER.sub("", text))


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name != "fo":  # a reference file system's whole table
                yield from _secrets(item, secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str) and value:
        yield value


def describe(error: BaseException, options: Any = None) -> str:
    """Put another library's error and its cause into words, without the URLs' or the options' secrets."""
    text = f"{type(error).__name__}: {error}"
    if error.__cause__:
        text += f" ({type(error.__cause__).__name__}: {error.__cause__})"
    for secret in sorted(_secrets(options, False), key=len, reverse=True):
        text = text.replace(secret, "...")
    return public(text)


def digest(*values: object) -> int:
    """Return a positive 63-bit number that is the same in every process and gives nothing away."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest()) >> 1 or 1
