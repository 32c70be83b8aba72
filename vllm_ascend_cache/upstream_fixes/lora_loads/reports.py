"""What workers tell the scheduler about a step's adapters. Any rank may fail alone, and only one returns an output."""

import itertools
import os
import weakref
from typing import NamedTuple

import numpy as np

from vllm_ascend_cache.common import shared_memory

# The start of the `stop_reason` of a request that has failed for its adapter.
STOP_REASON = "lora_request cannot be loaded"
# An attribute of a `SchedulerOutput`, which is pickled to the workers with it.
FORMS = "ascend_cache_adapter_forms"

# Ranks only ever set a field, so none takes back what another has said.
_CELL = np.dtype([("was_read", "?"), ("has_failed", "?"), ("is_missing", "?"), ("cause", "S509")])


class Form(NamedTuple):
    """Where to report on one adapter in one step. Both methods raise OSError on another host than the scheduler's."""

    address: shared_memory.Address
    cell: int

    def report_read(self) -> None:
        self._open()["was_read"] = True

    def report_failure(self, cause: str, is_missing: bool) -> None:
        """Unless it `is_missing`, the worker still has the copy that was to be replaced."""
        cell = self._open()
        cell["cause"], cell["has_failed"] = cause.encode(errors="backslashreplace"), True
        if is_missing:
            cell["is_missing"] = True

    def _open(self) -> np.ndarray:
        return np.frombuffer(shared_memory.attach(self.address), _CELL)[self.cell : self.cell + 1]


class Report(NamedTuple):
    was_read: bool
    has_failed: bool
    is_missing: bool
    cause: str


class Reports:
    """The scheduler's end. A form is good until `capacity` more have been handed out."""

    def __init__(self, capacity: int) -> None:
        descriptor, self._address = shared_memory.create(capacity * _CELL.itemsize)
        weakref.finalize(self, os.close, descriptor)
        self._cells = np.frombuffer(shared_memory.attach(self._address), _CELL)
        self._turns = itertools.cycle(range(capacity))

    def blank_form(self) -> Form:
        cell = next(self._turns)
        self._cells[cell] = False, False, False, b""
        return Form(self._address, cell)

    def read(self, form: Form) -> Report:
        was_read, has_failed, is_missing, cause = self._cells[form.cell].item()
        return Report(was_read, has_failed, is_missing, cause.decode(errors="ignore"))
