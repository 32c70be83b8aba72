"""What a disk or a store records of a namespace, for the `store` command. No hit depends on it."""

from typing import Literal

from pydantic import BaseModel, ValidationError


class ModelRecord(BaseModel):
    version: Literal[1] = 1
    # Those that its engines were started with, and serve under.
    names: list[str] = []
    # In a store: how long its entries live after their last use, in seconds.
    ttl: int | None = None

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()

    @classmethod
    def decode(cls, record: bytes | None) -> "ModelRecord":
        try:
            return cls.model_validate_json(record or b"{}")
        except ValidationError:
            return cls()

    def with_names(self, names: list[str]) -> "ModelRecord":
        return self.model_copy(update={"names": list(dict.fromkeys([*self.names, *names]))})
