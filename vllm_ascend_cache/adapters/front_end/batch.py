"""Reads the cache options of each line of `vllm run-batch`, which calls the routes' handlers without HTTP."""

import sys
from importlib import import_module

from pydantic import BaseModel

from vllm_ascend_cache.adapters.front_end import reading
from vllm_ascend_cache.request_options import applying
from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.patches import Function


def install() -> None:
    name = f"vllm.entrypoints.{'openai' if compat.is_before('0.30') else 'launchers'}.run_batch"
    patches.around(import_module(name), "run_request", _running)
    # `python -m` runs a second copy of the module.
    main = sys.modules["__main__"]
    if main.__spec__ and main.__spec__.name == name:
        patches.around(main, "run_request", _running)


def _running(run: Function, handle: Function, line: BaseModel, *args: object) -> object:
    async def handle_with_options(body: BaseModel) -> object:
        """vLLM turns a refusal from here into this line's 400."""
        with applying(reading.from_objects(dict(line), dict(body))):
            return await handle(body)

    return run(handle_with_options, line, *args)
