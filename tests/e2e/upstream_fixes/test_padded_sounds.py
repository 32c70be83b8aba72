"""A sound's frames are the same, whichever sounds are processed with it."""

import pytest
import transformers as hf

from rigs.architectures import multimodal
from rigs.front_ends import FrontEnd
from rigs.media import sound
from tests.e2e.upstream_fixes.support import on_lines_of

MARK = "<|audio_start|><|audio_pad|><|audio_end|>"


@on_lines_of("requests.padded_sounds")
def test_a_longer_sound_changes_the_last_frame_on_stock():
    (short, rate), (long, _), extract = sound(0, 1), sound(1, 2), hf.WhisperFeatureExtractor(128)
    alone, beside = (
        extract(sounds, sampling_rate=rate, padding=True).input_features[0] for sounds in ([short], [short, long])
    )
    *others, last = abs(beside[:, :100] - alone).max(0)
    assert max(others) < 1e-4 < 0.01 < last


@pytest.mark.full
def test_a_request_is_the_same_whichever_of_its_sounds_are_cached(tmp_path):
    def prompt(*sounds):
        return {"prompt": MARK * len(sounds), "multi_modal_data": {"audio": list(sounds)}}

    multimodal.qwen3_asr(tmp_path)
    front_end, sounds = FrontEnd(tmp_path, limit_mm_per_prompt={"audio": 3}), [sound(one, one) for one in (1, 3, 2)]
    cold = front_end.cold(prompt(*sounds))
    for known in sounds:
        front_end.cold(prompt(known))
        hits = front_end.hits()
        assert front_end.send(prompt(*sounds)) == cold
        assert front_end.hits() == hits + 1
