"""The least that a router between a prefill and a decode instance must do.

    python router.py PORT PREFILL_URL DECODE_URL

It sends the same fields as vllm-ascend's load-balancing proxy, which is the one to use with several of each.
"""

import sys

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

app = FastAPI()
client = httpx.AsyncClient(timeout=None, trust_env=False)


@app.post("/v1/completions")
@app.post("/v1/chat/completions")
async def route(request: Request) -> Response:
    prefill, decode = (url + request.url.path for url in sys.argv[2:])
    body = await request.json()
    headers = {name: request.headers[name] for name in ("authorization",) if name in request.headers}

    first = {name: value for name, value in body.items() if name not in ("stream_options", "max_completion_tokens")}
    first.update(stream=False, max_tokens=1, min_tokens=1, kv_transfer_params={"do_remote_decode": True})
    try:
        reply = await client.post(prefill, json=first, headers=headers)
        body["kv_transfer_params"] = reply.raise_for_status().json()["kv_transfer_params"]
    except httpx.HTTPError:
        pass  # The decode instance then computes the prompt itself, or says what is wrong with the request.

    answer = await client.send(client.build_request("POST", decode, json=body, headers=headers), stream=True)
    media_type = answer.headers.get("content-type")
    return StreamingResponse(answer.aiter_raw(), answer.status_code, None, media_type, BackgroundTask(answer.aclose))


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
