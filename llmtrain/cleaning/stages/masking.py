"""Replaces e-mail and IP addresses by ones that are reserved for examples.

datatrove's own patterns miss an address next to a Chinese character, take the quotes and `=` of source code for part of
an address, and match inside longer numbers. Its replacements rotate, and so depend on the documents that came before.
"""

import ipaddress
from contextlib import suppress

from datatrove.pipeline.formatters.pii import PIIReplacer


def _identifies_a_host(text: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(text)
        return not (address.is_loopback or address.is_unspecified or address.is_reserved)  # Netmasks are reserved.
    return False


_EMAIL = PIIReplacer(
    r"(?a)\b[\w.%+-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}(?![\w(])",
    "email@example.com",
)
_IPV4 = PIIReplacer(r"(?a)(?<!\w)(?<!\d\.)\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)", "192.0.2.1", _identifies_a_host)
_IPV6 = PIIReplacer(
    r"(?ai)\b[23][0-9a-f]{3}:[0-9a-f]{1,4}(?:::?[0-9a-f]{1,4}){1,6}\b", "2001:db8::1", _identifies_a_host
)


def mask(text: str) -> str:
    return _IPV6.replace(_IPV4.replace(_EMAIL.replace(text) if "@" in text else text))
