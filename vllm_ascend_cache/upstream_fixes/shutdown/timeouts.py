"""How long a stop may take. The engine and the process that would kill it both work this out."""

from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_cache import settings
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.kv_offload.scheduler.flush import FLUSH_SECONDS
from vllm_ascend_cache.upstream import compat
from vllm_ascend_cache.upstream.our_config import has_our_connector

# Besides the flush, an engine finishes its step and ends its workers.
_SECONDS_TO_EXIT = 15
# Of a timeout that the user gives, this much is kept for logging the loss before the kill.
_SECONDS_TO_REPORT = 0.5


def has_flush(config: VllmConfig) -> bool:
    return has_our_connector(config) and bool(tier_specs.names(settings.current()))


def seconds_to_flush(shutdown_timeout: float) -> float:
    given = _given(shutdown_timeout)
    return given - _SECONDS_TO_REPORT if given else FLUSH_SECONDS


def seconds_to_live(shutdown_timeout: float) -> float:
    return _given(shutdown_timeout) or FLUSH_SECONDS + _SECONDS_TO_EXIT


def _given(shutdown_timeout: float) -> float:
    """--shutdown-timeout, or else the variable that bounds an engine's life on 0.35. 0 for none."""
    if shutdown_timeout or compat.is_before("0.35") or not envs.is_set("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"):
        return shutdown_timeout
    return max(0, envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS)
