"""Keeps a store's password out of the messages that quote an argument."""

import re
from collections.abc import Iterable

_SECRET = re.compile("@|password=", re.IGNORECASE)


def may_hold_password(argument: str) -> bool:
    """Also for a URL that is mistyped."""
    return bool(_SECRET.search(argument))


def without_passwords(message: str, arguments: Iterable[str]) -> str:
    for argument in filter(may_hold_password, arguments):
        # argparse quotes only the value of --option=value.
        value = argument.partition("=")[2] if argument.startswith("-") else argument
        for quoted in (repr(value)[1:-1], value or argument):
            message = message.replace(quoted or argument, "***")
    return message
