"""Gives the turns of one conversation one id, for clients that send none."""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import xxhash
from cachetools import LRUCache

from vllm_ascend_cache.agent_prompts import BILLING_TAG

_MOST_TURNS = 200_000
_PIECE_BYTES = 256
# More requests than this at once are not one conversation, but many that begin alike.
_MOST_IN_FLIGHT = 4
_TEXT_FIELDS = ("text", "content", "output", "data", "url", "source", "image_url")
_DEEPEST = 6


class Conversations:
    """A request continues the longest earlier one that it begins with. Sharing a system prompt is not enough.

    It keeps only digests. A wrong guess costs a hit at most: an id chooses a replica, and opens no cache.
    """

    def __init__(self) -> None:
        self._ids: LRUCache[int, str] = LRUCache(_MOST_TURNS)
        # By the digest of some whole pieces: how many bytes after them a request has ended.
        self._ends: LRUCache[int, bytes] = LRUCache(_MOST_TURNS)
        self._num_in_flight: Counter[str] = Counter()
        self._seed = secrets.randbits(64)

    @contextmanager
    def id_of(self, body: Mapping[str, object], salt: object) -> Iterator[str | None]:
        """Leave once the request has ended. None if the body holds no prompt."""
        if not (text := _flattened(body).encode(errors="replace")):
            yield None
            return
        digest, found = xxhash.xxh3_128(repr((salt, body.get("model"))).encode(), self._seed), None
        for start in range(0, len(text) + 1, _PIECE_BYTES):
            pieces, rest = digest.intdigest(), text[start : start + _PIECE_BYTES]
            for end in self._ends.get(pieces, b""):
                found = self._ids.get(_joined(pieces, rest[:end]), found)
            digest.update(rest)
        if not found or self._num_in_flight[found] >= _MOST_IN_FLIGHT:
            found = secrets.token_hex(16)
        self._ends[pieces] = bytes(sorted({*self._ends.get(pieces, b""), len(rest)}))
        self._ids[_joined(pieces, rest)] = found
        self._num_in_flight[found] += 1
        try:
            yield found
        finally:
            self._num_in_flight -= Counter([found])


def _joined(pieces: int, rest: bytes) -> int:
    return pieces ^ xxhash.xxh3_128_intdigest(rest)


def _flattened(body: Mapping[str, object]) -> str:
    """What the client has said so far. Clients rewrite earlier answers, as when they strip the reasoning."""
    if prompt := body.get("prompt") or body.get("token_ids"):
        return prompt if isinstance(prompt, str) else str(prompt).rstrip("]")
    turns = body.get("messages") or body.get("input")
    if not isinstance(turns, str | list):
        return ""
    said = [turns] if isinstance(turns, str) else [turn for turn in turns if not _is_an_answer(turn)]
    return "\0".join(map(_text_of, [body.get("system") or body.get("instructions"), *said]))


def _is_an_answer(turn: object) -> bool:
    return isinstance(turn, dict) and (turn.get("role") == "assistant" or turn.get("type") == "reasoning")


def _text_of(value: object, depth: int = 0) -> str:
    """The same for a string and for a list of parts, wherever a `cache_control` stands."""
    if isinstance(value, str):
        return value.partition("\n")[2] if value.startswith(BILLING_TAG) else value
    parts = list(map(value.get, _TEXT_FIELDS)) if isinstance(value, dict) else value
    return "".join(_text_of(part, depth + 1) for part in parts) if isinstance(parts, list) and depth < _DEEPEST else ""
