"""Records each request that ran in the trace file, if the operator has named one."""

import time

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_ascend_cache import request_options
from vllm_ascend_cache.adapters.keys import hash_seed
from vllm_ascend_cache.settings import SettingError, Settings, variable
from vllm_ascend_cache.trace.recorder import TraceRecorder


class RequestTrace:
    _recorder: TraceRecorder | None = None

    def __init__(self, scheduler: Scheduler, options: Settings) -> None:
        manager = scheduler.kv_cache_manager
        if options.trace_file is None or not manager.enable_caching:
            return
        engine = scheduler.parallel_config.data_parallel_index
        path = f"{options.trace_file}.{engine}" if engine else options.trace_file
        secret = options.trace_secret.get_secret_value() if options.trace_secret else None
        if secret:
            hash_seed.share_hash_seed(scheduler.cache_config.prefix_caching_hash_algo, secret)
        try:
            self._recorder = TraceRecorder(path, manager.block_pool.hash_block_size, options.trace_size, secret)
        except ValueError as error:
            raise SettingError(f"{variable('trace_file')}: {error}") from None

    def write(self, request: Request) -> None:
        if self._recorder and (request.num_computed_tokens or request.num_output_tokens):
            arrival = time.monotonic() - (time.time() - request.arrival_time)
            # Without hashes each block gets a random id, which links a private request to no other.
            hashes = request.block_hashes if request_options.of_request(request).stores else ()
            self._recorder.write(hashes, request.num_prompt_tokens, request.num_output_tokens, arrival)

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
