"""The error that refuses a request."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.exceptions import VLLMValidationError


class Refusal(VLLMValidationError, ValueError):
    """A 400 over HTTP, and a ValueError from `LLM`. On 0.35, vLLM's own class is not a ValueError."""

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        # The message may quote a client's text, and a response cannot hold a lone surrogate.
        VLLMValidationError.__init__(self, message.encode(errors="backslashreplace").decode(), parameter=parameter)

    @classmethod
    def of(cls, field: str, problem: str) -> "Refusal":
        return cls(f"{field} {problem}.", parameter=field)


@contextmanager
def as_refusals() -> Iterator[None]:
    """Some of vLLM's checks raise a plain ValueError, which 0.35 answers with a 500 and no message."""
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise Refusal(str(error)) from None
