"""Sizes as messages show them."""


def gib(size: float) -> str:
    return f"{size / 2**30:.4g} GiB"
