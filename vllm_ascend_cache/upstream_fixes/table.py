"""The one table that installs the fixes. A fix's module is imported only on the lines that have its bug."""

from enum import Enum, auto
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from vllm_ascend_cache.upstream import compat, versions


class Place(Enum):
    """Where a fix goes. Its module has either a mixin named `Fix`, or a function `install`."""

    # Mixins, between our scheduler and the stock one.
    SCHEDULER = auto()
    # The same, for a scheduler that has our connector.
    SCHEDULER_WITH_TIERS = auto()
    # `install()` in the engine core, before its scheduler is built.
    ENGINE_CORE = auto()


class Fix(NamedTuple):
    module: str
    place: Place
    # The first release line that has the bug, and the first that no longer has it.
    since: str = versions.LINES[0]
    gone_in: str | None = None

    def applies(self) -> bool:
        return not compat.is_before(self.since) and (self.gone_in is None or compat.is_before(self.gone_in))


FIXES = (
    Fix("scheduler.load_takes_a_hit", Place.SCHEDULER_WITH_TIERS, gone_in="0.30"),
    Fix("scheduler.prefill_never_preempts", Place.SCHEDULER_WITH_TIERS, gone_in="0.30"),
    Fix("scheduler.loaded_request_waits", Place.SCHEDULER_WITH_TIERS, gone_in="0.35"),
    Fix("scheduler.chunks_with_a_connector", Place.SCHEDULER_WITH_TIERS, since="0.30", gone_in="0.35"),
    Fix("scheduler.self_preemption", Place.SCHEDULER, since="0.30"),
    Fix("scheduler.draft_padding", Place.SCHEDULER, since="0.30"),
    Fix("scheduler.unaligned_chunk", Place.SCHEDULER, gone_in="0.30"),
    Fix("scheduler.reset_drops_tokens", Place.SCHEDULER, gone_in="0.30"),
    Fix("scheduler.grammar_before_min_tokens", Place.SCHEDULER, gone_in="0.30"),
    Fix("scheduler.state_overcount", Place.SCHEDULER, gone_in="0.35"),
    Fix("scheduler.stale_session_hash", Place.SCHEDULER, gone_in="0.35"),
    Fix("scheduler.oversized_request", Place.SCHEDULER),
    Fix("scheduler.uncomputed_blocks", Place.SCHEDULER),
    Fix("requests.grammars", Place.ENGINE_CORE, gone_in="0.30"),
)


def install(place: Place, *args: object) -> None:
    for module in _modules(place):
        module.install(*args)


def mixins(place: Place) -> tuple[type, ...]:
    """The outermost first."""
    return tuple(module.Fix for module in _modules(place))


def _modules(place: Place) -> list[ModuleType]:
    return [import_module(f"{__package__}.{fix.module}") for fix in FIXES if fix.place is place and fix.applies()]
