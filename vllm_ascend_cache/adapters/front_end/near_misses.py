"""Names that can only be meant as `cache_salt` or `cache_store`. Ignoring one would expose a prompt."""

import re
from functools import lru_cache

from vllm_ascend_cache.request_options import SALT, STORE

_LONGEST = 32
_FORMS = {SALT: ("salt", "salted", "salting"), STORE: ("store", "storing", "storage")}
_QUALIFIERS = ("x", "kv", "no", "prefix", "prompt", "vllm")


def meant_by(name: str) -> str | None:
    """The option that `name` is or nearly is. Case, separators, the order of the words and one slip do not count."""
    return _meant_by(name) if len(name) <= _LONGEST else None


@lru_cache(maxsize=1024)
def _meant_by(name: str) -> str | None:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if len(words) > 2 and words[0] in _QUALIFIERS:
        del words[0]
    for option, (word, *other_forms) in _FORMS.items():
        if _is_near("".join(words), f"cache{word}"):
            return option
        for first, second in (words, words[::-1]) if len(words) == 2 else ():
            if _is_near(first, "cache") and (_is_near(second, word) or second in other_forms):
                return option
    return None


def _is_near(given: str, wanted: str) -> bool:
    """Equal but for one letter that is added, missing or changed, or two that are swapped."""
    while given and wanted and given[0] == wanted[0]:
        given, wanted = given[1:], wanted[1:]
    while given and wanted and given[-1] == wanted[-1]:
        given, wanted = given[:-1], wanted[:-1]
    return max(len(given), len(wanted)) <= 1 or (len(given) == 2 and given == wanted[::-1])
