"""vLLM's front end without an engine: what it would send for a prompt, or why it refuses."""

from typing import NamedTuple
from unittest import mock

from rigs.harness import BASE_OPTIONS
from vllm_ascend_cache.multimodal.digest import digest


class Sent(NamedTuple):
    token_ids: list[int]
    # For each item: its modality, offset, length, and a digest of its tensors and of the tokens that they replace.
    items: list[tuple]
    keys: list[str]

    def same_input_as(self, other):
        return self[:2] == other[:2]


class FrontEnd:
    def __init__(self, model, **options):
        from vllm import EngineArgs
        from vllm.model_executor.models import registry
        from vllm.renderers import renderer_from_config
        from vllm.v1.engine.input_processor import InputProcessor

        # Left to itself, vLLM imports everything anew in another process to learn what a model's class can do.
        with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
            config = EngineArgs(str(model), **BASE_OPTIONS | options).create_engine_config()
        self.renderer = renderer_from_config(config)
        self._processor = InputProcessor(config, self.renderer)

    def send(self, prompt, params=None):
        from vllm import SamplingParams

        (rendered,) = self.renderer.render_cmpl([dict(prompt)])
        request = self._processor.process_inputs("1", rendered, params or SamplingParams(), ("generate", "embed"))
        features = request.mm_features or []
        return Sent(request.prompt_token_ids, list(map(_described, features)), [one.identifier for one in features])

    def cold(self, prompt, params=None):
        self.renderer.clear_mm_cache()
        return self.send(prompt, params)

    def hits(self):
        return self.renderer.mm_processor_cache.make_stats().hits


def _described(feature):
    place, tensors = feature.mm_position, sorted(feature.data.get_data().items())
    return feature.modality, place.offset, place.length, digest(tensors, place.is_embed)
