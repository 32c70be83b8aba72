"""The block hashes of prompts with media, from the front end on. It runs on 456a1eb too, which printed the fixture."""

import json
import sys
from pathlib import Path
from unittest import mock

from vllm import EngineArgs, SamplingParams
from vllm.renderers import renderer_from_config
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

from rigs.harness import BASE_OPTIONS
from rigs.media import VIDEO, image, prompt, video

BLOCK = 16
TEXT = " one" * BLOCK


def questions():
    small = image(0, 64, 64, 3)
    yield "image", prompt(TEXT, image(0))
    yield "one image twice", prompt(TEXT, small, small)
    yield "id", prompt(TEXT, small, multi_modal_uuids={"image": ["photo"]})
    yield "id alone", prompt(TEXT, None, multi_modal_uuids={"image": ["photo"]})
    yield "video", {"prompt": TEXT + VIDEO, "multi_modal_data": {"video": [video(0)]}}


def requests(model, params=None):
    """As the engine gets them. vLLM's hash of an item covers the model's path, so give a relative one."""
    config = EngineArgs(model, **BASE_OPTIONS).create_engine_config()
    config.scheduler_config.get_scheduler_cls()
    renderer = renderer_from_config(config)
    processor = InputProcessor(config, renderer)
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    for salt in "alice", None:
        for name, question in questions():
            (rendered,) = renderer.render_cmpl([question | {"prompt": question["prompt"] + TEXT, "cache_salt": salt}])
            sent = processor.process_inputs("1", rendered, params or SamplingParams(), ("generate",))
            with mock.patch.object(kv_cache_utils, "NONE_HASH", bytes(32), create=True):
                yield f"{name}, salt {salt}", Request.from_engine_core_request(sent, hasher)


if __name__ == "__main__":
    # The last block's hash covers all the blocks before it.
    hashes = {name: request.block_hashes[-1].hex() for name, request in requests(sys.argv[1])}
    Path(sys.argv[2]).write_text(json.dumps(hashes))
