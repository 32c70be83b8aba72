"""What each route of vLLM's server does with a prompt. A route that is not here fails `test_routes.py`."""

from tests.e2e.front_end.support import CHAT

_CHAT, _TEXT = dict(messages=CHAT, max_tokens=2), dict(prompt="Hello", max_tokens=2)
_BEAMS, _STREAM = dict(use_beam_search=True, n=2), dict(stream=True)
_RESPONSE = dict(input="Hello", max_output_tokens=2)
_PAIRS, _RERANK = dict(text_1="Hello", text_2=["One", "Two"]), dict(query="Hello", documents=["One", "Two"])

# Each with a body for each way in which it makes requests to the engine.
GENERATING = {
    "/v1/completions": [_TEXT, _TEXT | _STREAM | dict(prompt=["One", "Two"], n=2), _TEXT | _BEAMS],
    "/v1/chat/completions": [_CHAT, _CHAT | _STREAM, _CHAT | _BEAMS, _CHAT | _BEAMS | _STREAM],
    "/v1/chat/completions/batch": [_CHAT | dict(messages=[CHAT, CHAT])],
    "/v1/responses": [_RESPONSE, _RESPONSE | _STREAM],
    "/v1/messages": [_CHAT, _CHAT | _STREAM],
    "/cohere/v2/chat": [_CHAT],
    "/invocations": [_CHAT, _TEXT],
    "/inference/v1/generate": [dict(token_ids=[5, 6], sampling_params=dict(max_tokens=2))],
    "/generative_scoring": [dict(query="Hello", items=["a", "b"], label_token_ids=[30, 31])],
    "/v1/decisions": [dict(input="Hello", questions=[dict(type="predicate", instructions="Is it?")])],
    "/v1/systemone": [
        dict(state="Hello", questions={"q": dict(type="choice", instructions="Which?", criteria=dict(a="A", b="B"))})
    ],
}
POOLING = {
    "/pooling": [dict(input="Hello")],
    "/classify": [dict(input=["One", "Two"]), dict(messages=CHAT)],
    "/v1/embeddings": [dict(input=["One", "Two"]), dict(messages=CHAT)],
    "/v2/embed": [dict(texts=["One", "Two"])],
    "/invocations": [dict(input="Hello")],
    **dict.fromkeys(["/score", "/v1/score"], (_PAIRS,)),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], (_RERANK,)),
}
SPEECH = ("/v1/audio/transcriptions", "/v1/audio/translations")
WEBSOCKETS = ("/v1/realtime",)
# These answer with a request for /inference/v1/generate.
RENDERING = {
    "/v1/completions/render": _TEXT,
    "/v1/chat/completions/render": _CHAT,
    "/v1/messages/render": _CHAT,
    "/v1/responses/render": _RESPONSE,
    "/cohere/v2/chat/render": _CHAT,
}
# These send no prompt to the engine. Those that count tokens may process media, under the same options.
OTHERS = """
/tokenize /detokenize /v1/messages/count_tokens /v1/chat/completions/derender /v1/completions/derender /ping
/v1/responses/{response_id}/cancel /abort_requests /inference/v1/abort_requests /scale_elastic_ep
/is_scaling_elastic_ep /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /collective_rpc /sleep /wake_up
/release_kv_cache_memory /pause /resume /init_weight_transfer_engine /shutdown_weight_transfer_engine
/start_weight_update /start_draft_weight_update /update_weights /finish_weight_update /update_weight_version
/weight_checker /set_metrics_level
""".split()  # noqa: SIM905
