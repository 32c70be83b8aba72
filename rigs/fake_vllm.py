"""In place of `vllm serve`, for tests of what stands before it. It answers with what it was sent.

A body with `"hold": true` is answered only by a stream's first chunk. `/state` tells how many such are open.
"""

import argparse
import asyncio
import os
import signal
import sys
from pathlib import Path

from aiohttp import WSMsgType, web

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host")
parser.add_argument("--port", type=int)
OPTIONS, _ = parser.parse_known_args()
NUMBER = int(os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")[0])
DIRECTORY = Path(os.environ["FAKE_VLLM_DIRECTORY"])
STATE = {"held": 0, "paths": []}
METRICS = """# TYPE vllm:cache_config_info gauge
vllm:cache_config_info{block_size="128"} 1.0
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running %d
"""


async def handle(request):
    key = os.getenv("VLLM_API_KEY")
    if request.path.startswith("/v1") and key and request.headers.get("Authorization") != f"Bearer {key}":
        raise web.HTTPUnauthorized
    if request.path in ("/health", "/metrics"):
        return web.Response(text=METRICS % NUMBER)
    if request.path == "/state":
        return web.json_response(STATE)
    if request.path == "/v1/realtime":
        await (socket := web.WebSocketResponse()).prepare(request)
        if (message := await socket.receive()).type is WSMsgType.TEXT:
            await socket.send_str(message.data + request.headers["X-Cache-Salt"])
        await socket.close(code=4000, message=b"done")
        return socket
    body = await request.read()
    STATE["paths"].append(request.path)
    if request.path.startswith("/v1/responses/") and request.path != f"/v1/responses/{NUMBER}":
        raise web.HTTPNotFound
    if b'"hold"' in body:
        STATE["held"] += 1
        try:
            if b'"stream"' in body:
                await (stream := web.StreamResponse()).prepare(request)
                await stream.write(b"%d\n" % NUMBER)
            await asyncio.Future()
        finally:
            STATE["held"] -= 1
    seen = dict(replica=NUMBER, path=request.raw_path, headers=dict(request.headers), body=body.decode("latin-1"))
    return web.json_response(seen | {"token_ids": [1, 2, 3]})


async def serve():
    """As in vLLM, a repeated signal changes nothing. A killed parent sends one for each of its threads."""
    is_stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, is_stopping.set)
    app = web.Application(client_max_size=1 << 30, handler_args={"auto_decompress": False})
    app.router.add_route("*", "/{path:.*}", handle)
    await (runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, OPTIONS.host, OPTIONS.port).start()
    await is_stopping.wait()
    await runner.cleanup()
    await asyncio.sleep(0.3)
    (DIRECTORY / f"flushed-{NUMBER}").touch()


if (DIRECTORY / f"broken-{NUMBER}").exists():
    sys.exit("ValueError: this replica is broken")
asyncio.run(serve())
