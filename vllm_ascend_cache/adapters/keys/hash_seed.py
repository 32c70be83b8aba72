"""Gives engines that share entries or a trace secret the same start for their chains of block hashes.

Call in the engine core, which reads the seed once it has built its scheduler. A seed that the user has set stays.
"""

import hashlib
import os

from vllm_ascend_cache.upstream import compat


def use_fixed_seed() -> None:
    """0.23 starts from a random value otherwise. Later lines have a fixed seed."""
    if compat.is_before("0.30"):
        os.environ.setdefault("PYTHONHASHSEED", "0")


def share_hash_seed(algorithm: str, secret: str) -> None:
    if "sha256" in algorithm:
        # This is the tiers' own value, so stored blocks still hit.
        return use_fixed_seed()
    # With a known seed, collisions of a weak hash could be prepared. Python takes seeds of up to 32 bits.
    digest = hashlib.blake2s(os.fsencode(secret), person=b"hashseed", digest_size=4)
    os.environ.setdefault("PYTHONHASHSEED", str(int.from_bytes(digest.digest(), "little")))
