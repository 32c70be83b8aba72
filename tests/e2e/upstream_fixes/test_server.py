"""How a stock server refuses a request, and how it stops. When a test fails, upstream has changed, and a fix may go."""

import os
import signal

import pytest

from rigs import harness
from rigs.stopping import has_ended, listeners
from rigs.waiting import wait_until
from tests.e2e.upstream_fixes.support import STOCK, on_lines_of, with_tokenizer

pytestmark = pytest.mark.full

SLOW_TO_STOP = dict(scheduler_cls="tests.e2e.upstream_fixes.slow_to_stop.SlowToStop", async_scheduling=False)


@pytest.fixture(scope="module")
def server(dense_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stock_server")
    env = STOCK | harness.FORK | {"PYTHONPATH": os.pathsep.join([os.getenv("PYTHONPATH", ""), str(harness.ROOT)])}
    with harness.server(dense_model, directory, env, **with_tokenizer(directory), **SLOW_TO_STOP) as running:
        yield running


@on_lines_of("requests.stream_status")
def test_a_refused_stream_has_the_status_200(server):
    body = dict(prompt="One", logit_bias={"99999": 1})
    assert server.post("/v1/completions", **body).status_code == 400
    response = server.post("/v1/completions", stream=True, **body)
    assert response.status_code == 200
    assert "logit_bias" in response.text


@on_lines_of("requests.messages_status")
def test_anthropics_route_refuses_with_a_500(server):
    body = dict(messages=[{"role": "user", "content": "One" * 1000}], max_tokens=1)
    assert server.post("/v1/chat/completions", **body).status_code == 400
    assert server.post("/v1/messages", **body).status_code == 500


@on_lines_of("shutdown.port")
def test_a_forked_engine_holds_the_port(server):
    assert set(listeners(server)) > {server.pid}


@on_lines_of("shutdown.parent")
def test_the_server_kills_an_engine_that_is_still_writing(server):
    """It comes last among the server's tests, since it ends the server."""
    os.kill(server.pid, signal.SIGTERM)
    wait_until(lambda: has_ended(server.pid), 120)
    assert "force killing" in server.log()
    assert "The writes end." not in server.log()


def _engine_pid(llm):
    return llm.llm_engine.engine_core.resources.engine_manager.processes[0].pid


@on_lines_of("shutdown.engine")
def test_a_second_signal_ends_the_writes_of_an_engine_that_stops(dense_model, tmp_path):
    """An engine gets two after a signal to its process group, since its parent sends one too."""
    with harness.engine(dense_model, tmp_path, STOCK, skip_tokenizer_init=True, **SLOW_TO_STOP) as engine:
        pid = engine.run(_engine_pid)
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: "The writes begin." in engine.log())
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: has_ended(pid), 120)
        assert "The writes end." not in engine.log()
