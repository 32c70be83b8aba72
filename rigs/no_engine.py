"""vLLM's real `LLM` and HTTP server in this process, over an engine core that only records what it is sent."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from starlette.testclient import TestClient
from vllm import LLM, AsyncEngineArgs
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists

from rigs.harness import BASE_OPTIONS, LINE, _flags

_MODULES = {
    "0.23": ("openai.cli_args", "openai.api_server", "openai.api_server", "openai.run_batch"),
    "0.30": ("launchers.cli_args", "launchers.app", "launchers.api_server.app_state", "launchers.run_batch"),
    "0.35": ("common.cli_args", "launchers.app", "launchers.api_server.app_state", "launchers.run_batch"),
}
cli_args, app_module, app_state, run_batch = (import_module(f"vllm.entrypoints.{name}") for name in _MODULES[LINE])
TOKEN = 70


class RecordingCore:
    """It ends each request at once, with one token or with a vector of ones."""

    def __init__(self, tasks):
        self.requests = []
        self.resources = SimpleNamespace(engine_dead=False, engine_manager=None)
        self._tasks, self._outputs = tasks, asyncio.Queue()

    def take(self):
        """The requests since the last call."""
        taken, self.requests = self.requests, []
        return taken

    def get_supported_tasks(self):
        return self._tasks

    def add_request(self, request):
        self.requests.append(request)
        self._outputs.put_nowait(EngineCoreOutputs(outputs=[_output(request)]))

    def get_output(self):
        return self._outputs.get_nowait()

    async def get_supported_tasks_async(self):
        return self._tasks

    async def add_request_async(self, request):
        self.add_request(request)

    async def get_output_async(self):
        return await self._outputs.get()

    def __getattr__(self, name):
        return mock.AsyncMock() if name.endswith("_async") else mock.Mock(return_value=False)


def _output(request):
    if (params := request.sampling_params) is None:
        vector = torch.ones(1 if request.pooling_params.task == "classify" else 4)
        return EngineCoreOutput(request.request_id, [], pooling_output=vector, finish_reason=FinishReason.STOP)
    logprobs = None
    if params.logprobs is not None or params.logprob_token_ids:
        ids = np.array([[TOKEN, *(params.logprob_token_ids or range(TOKEN, TOKEN + params.logprobs))]])
        logprobs = LogprobsLists(ids, -np.ones(ids.shape, np.float32), np.ones(1, int))
    return EngineCoreOutput(request.request_id, [TOKEN], logprobs, finish_reason=FinishReason.LENGTH)


@contextmanager
def over(core):
    """Engines that are built within this talk to `core`."""
    with (
        mock.patch.object(EngineCoreClient, "make_client", return_value=core),
        mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core),
        # Left to itself, vLLM imports everything anew in another process to learn what a model's class can do.
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
    ):
        yield


def llm(model, tasks, **options):
    """Returns it with its core."""
    with over(core := RecordingCore(tasks)):
        return LLM(str(model), **BASE_OPTIONS | options), core


def arguments(model, module=cli_args, **options):
    options = BASE_OPTIONS | dict(model=model, served_model_name="m") | options
    return module.make_arg_parser(FlexibleArgumentParser()).parse_args([*_flags(options), "--disable-log-stats"])


@contextmanager
def server(model, tasks, **options):
    """Yields a client, with the core as its `core`. `tasks` are those that the model's worker would report."""
    args = arguments(model, **options)
    with over(core := RecordingCore(tasks)):
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        engine = AsyncLLM.from_vllm_config(config, disable_log_stats=True)
    app = app_module.build_app(args, tasks, engine.model_config)

    @asynccontextmanager
    async def lifespan(_):
        await app_state.init_app_state(engine, app.state, args, tasks)
        yield
        engine.shutdown()

    app.router.lifespan_context = lifespan
    with TestClient(app, raise_server_exceptions=False) as client:
        client.core, client.engine = core, engine
        yield client
