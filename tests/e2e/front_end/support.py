from vllm_ascend_cache import request_options
from vllm_ascend_cache.request_options import RequestOptions

TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}<|endoftext|>Answer:"
CHAT = [{"role": "user", "content": "Hello"}]
POOLING = dict(runner="pooling")
_RERANKING = dict(classifier_from_token=["n", "y"], is_original_qwen3_reranker=True)
RERANKER = POOLING | dict(hf_overrides=dict(architectures=["Qwen3ForSequenceClassification"], **_RERANKING))
PRIVATE = RequestOptions(stores=False)
PLAIN = RequestOptions()


def sent(core):
    """The salt and the options of each request to the engine, as its scheduler reads them."""
    return [(request.cache_salt, request_options.of_request(request)) for request in core.take()]
