"""Gives the engines that share a trace secret the same start for their chains of block hashes."""

import hashlib
import os

from vllm_ascend_cache.upstream import compat


def share_hash_seed(algorithm: str, secret: str) -> None:
    """In the engine core, which reads the seed once it has built its scheduler. A seed that the user has set stays."""
    if "sha256" not in algorithm:
        # With a known seed, collisions of a weak hash could be prepared. Python takes seeds of up to 32 bits.
        digest = hashlib.blake2s(os.fsencode(secret), person=b"hashseed", digest_size=4)
        os.environ.setdefault("PYTHONHASHSEED", str(int.from_bytes(digest.digest(), "little")))
    elif compat.is_before("0.30"):
        # The tiers' own value, so that stored blocks still hit. Later lines have a fixed seed.
        os.environ.setdefault("PYTHONHASHSEED", "0")
