"""A vision model on two ranks, with room on the device for two images, and chunks that cut images in two."""

import pytest

from rigs import harness
from rigs.media import TEMPLATE, VIDEO, as_users_send_them, chat, image, prompt, video
from rigs.tiers import EXACT, SEEDED, answer_of, ask, count, wipe
from rigs.waiting import wait_until

OPTIONS = dict(max_num_batched_tokens=40, max_num_seqs=4, max_model_len=512, num_gpu_blocks_override=16)
OPTIONS.update(limit_mm_per_prompt={"image": 2, "video": 1}, worker_extension_cls="rigs.media.VisionProbe")
QUESTIONS = [prompt(text, image(seed)) for text in ("One. " * 9, "Two, ", "And three: " * 5) for seed in range(6)]


@pytest.fixture(scope="module")
def engine(vision_model, tmp_path_factory):
    options = OPTIONS | dict(tensor_parallel_size=2, kv_offloading_size=0.05)
    with harness.engine(vision_model, tmp_path_factory.mktemp("vision"), EXACT, **options) as running:
        yield running


def _reset(llm):
    llm.reset_mm_cache()
    llm.llm_engine.reset_encoder_cache()
    while not llm.reset_prefix_cache(reset_connector=True):
        pass


def uncached(engine, question):
    engine.run(_reset)
    return ask(engine, question)[0]


class Counts:
    def __init__(self, engine):
        self._engine, self._before = engine, self._read(engine)

    @staticmethod
    def _read(engine):
        first, *others = engine.probe("num_encoded")
        assert set(others) <= {first}
        processor = [engine.metric(f"vllm:mm_host_cache_{name}", cache="processor") for name in ("queries", "hits")]
        return processor[0] - processor[1], first, engine.metric("vllm:mm_host_cache_hits", cache="encoder")

    def take(self):
        """Since the last call: items processed, items encoded, and items that the host's encoder cache gave."""
        before, self._before = self._before, self._read(self._engine)
        return tuple(now - then for now, then in zip(self._before, before, strict=True))


def flood(engine):
    for seed in range(100, 104):
        ask(engine, prompt("Flood", image(seed)), max_tokens=1)


def test_each_image_is_processed_once_and_encoded_once(engine):
    expected = [uncached(engine, question) for question in QUESTIONS[-6:]]
    engine.run(_reset)
    counts = Counts(engine)
    answers = [ask(engine, question)[0] for question in QUESTIONS]
    assert counts.take() == (6, 6, 12) and answers[-6:] == expected
    assert engine.metric("vllm:mm_host_cache_bytes", cache="encoder") == 2 * 6 * 16 * 256 * 2


@pytest.mark.full
def test_the_tokens_are_those_of_an_engine_with_the_caches_off(engine, vision_model, tmp_path):
    off = EXACT | {"VLLM_ASCEND_CACHE_ENCODER_SIZE": "0"}
    options = OPTIONS | dict(mm_processor_cache_gb=0, tensor_parallel_size=2)
    with harness.engine(vision_model, tmp_path, off, **options) as plain:
        plain.probe("num_encoded")
        expected = [ask(plain, question)[0] for question in QUESTIONS]
        assert plain.probe("num_encoded") == [18, 18]
    assert [ask(engine, question)[0] for question in QUESTIONS] == expected


def test_a_video_and_a_batch_that_waits_for_room_are_right_too(engine):
    questions = [{"prompt": f"{text}{VIDEO}?", "multi_modal_data": {"video": [video(1)]}} for text in ("A", "Another")]
    questions += [prompt("Twice", image(7), image(7)), prompt("Both", image(8), image(7)), prompt("One", image(8))]
    expected = [uncached(engine, question) for question in questions]
    engine.run(_reset)
    ask(engine, questions[0])
    flood(engine)
    counts = Counts(engine)
    outputs = engine.generate(questions[1:], [SEEDED] * 4)
    assert [[token for token, _ in answer_of(one)] for one in outputs] == [[t for t, _ in one] for one in expected[1:]]
    assert answer_of(outputs[0]) == expected[1] and counts.take()[1] == 2


def test_an_output_that_one_rank_has_lost_is_a_miss_on_both(engine):
    expected = uncached(engine, QUESTIONS[0])
    flood(engine)
    engine.probe("lose_outputs_on_rank", 1)
    counts = Counts(engine)
    assert ask(engine, QUESTIONS[0])[0] == expected and counts.take() == (0, 1, 0)


def test_media_are_not_kept_for_a_request_that_stores_nothing(engine):
    expected, private = uncached(engine, QUESTIONS[0]), {"extra_args": {"cache_store": 0}}
    engine.run(_reset)
    counts = Counts(engine)
    assert ask(engine, QUESTIONS[0], **private)[0] == expected
    engine.run(_chat, chat("Look", next(iter(as_users_send_them().values()))), private)
    assert counts.take() == (2, 2, 0)
    assert [engine.metric("vllm:mm_host_cache_bytes", cache=name) for name in ("processor", "encoder")] == [0, 0]
    wait_until(lambda: engine.probe("held_outputs") == [[[], []]] * 2)
    assert ask(engine, QUESTIONS[0])[0] == expected and counts.take() == (1, 1, 0)
    ask(engine, QUESTIONS[1])
    flood(engine)
    counts.take()
    ask(engine, QUESTIONS[1], **private)
    assert counts.take() == (0, 0, 1)


def test_a_request_beside_one_that_stores_nothing_does_not_get_its_output(engine):
    engine.run(_reset)
    counts = Counts(engine)
    questions = [prompt(text, image(40)) for text in "AB"]
    engine.generate(questions, [SEEDED | {"extra_args": {"cache_store": 0}}] * 2)
    assert counts.take() == (2, 2, 0)
    engine.generate(questions, [SEEDED] * 2)
    assert counts.take() == (1, 1, 0)


def test_each_salt_has_its_own_entry_in_all_three_caches(engine):
    expected = uncached(engine, prompt("First", image(41)))
    counts = Counts(engine)
    for salt in "alice", "bob":
        assert ask(engine, prompt("First", image(41), cache_salt=salt))[0] == expected
        assert counts.take() == (1, 1, 0)
        ask(engine, prompt("On the device", image(41), cache_salt=salt))
        assert counts.take() == (0, 0, 0)
    flood(engine)
    counts.take()
    assert ask(engine, prompt("First", image(41), cache_salt="alice"))[0] == expected
    assert counts.take() == (0, 0, 1)


def _chat(llm, messages, options=()):
    from vllm import SamplingParams

    return llm.chat(messages, SamplingParams(**SEEDED | dict(options)), chat_template=TEMPLATE, use_tqdm=False)[0]


def test_images_as_users_send_them_give_the_same_answer_cached(engine):
    chats, expected = [chat("Look", url) for url in as_users_send_them().values()], []
    for messages in chats:
        engine.run(_reset)
        expected.append(answer_of(engine.run(_chat, messages)))
    engine.run(_reset)
    counts = Counts(engine)
    assert [answer_of(engine.run(_chat, messages)) for messages in chats * 2] == expected * 2
    processed, encoded, _ = counts.take()
    assert processed == encoded >= len(set(map(tuple, expected))) >= 5


def test_a_clients_own_id_holds_only_within_its_salt(engine):
    expected = [uncached(engine, prompt("Mine", image(seed))) for seed in (0, 1)]
    named = dict(multi_modal_uuids={"image": ["photo"]})
    for seed, salt in [(0, "first tenant"), (1, "second tenant")]:
        assert ask(engine, prompt("Mine", image(seed), cache_salt=salt, **named))[0] == expected[seed]
    assert ask(engine, prompt("Mine", None, cache_salt="first tenant", **named))[0] == expected[0]
    with pytest.raises(Exception, match="Cache miss"):
        ask(engine, prompt("Mine", None, **named))


@pytest.mark.parametrize("side", [64, 128])
def test_an_id_that_comes_back_with_another_image_gets_that_images_answer(engine, side):
    named = dict(multi_modal_uuids={"image": ["reused"]})
    expected = uncached(engine, prompt("Again", image(31)))
    ask(engine, prompt("Again", image(30, side, side, 3), **named))
    flood(engine)
    counts = Counts(engine)
    assert ask(engine, prompt("Again", image(31), **named))[0] == expected
    assert ask(engine, prompt("Again", None, **named))[0] == expected
    assert counts.take() == (1, 1, 0)


def test_dotted_options_do_not_pass_for_nested_ones(engine):
    size = {"longest_edge": 4096, "shortest_edge": 1024}
    dotted = prompt("Small", image(32), mm_processor_kwargs={f"size.{name}": size[name] for name in size})
    nested = prompt("Small", image(32), mm_processor_kwargs={"size": size})
    expected = uncached(engine, nested)
    assert uncached(engine, dotted) != expected
    counts = Counts(engine)
    assert [ask(engine, nested)[0], ask(engine, nested)[0]] == [expected] * 2
    assert counts.take() == (1, 1, 0)


def test_an_image_in_a_rejected_request_is_served_the_next_time(engine):
    expected = uncached(engine, prompt("Short", image(9)))
    engine.run(_reset)
    counts = Counts(engine)
    with pytest.raises(Exception, match="maximum"):
        ask(engine, prompt(" one" * 496, image(9)))
    assert ask(engine, prompt("Short", image(9)))[0] == expected and counts.take() == (1, 1, 0)


def test_the_kv_tiers_tell_images_apart_and_restore_them_on_both_ranks(engine):
    named = [dict(multi_modal_uuids={"image": [f"{head}-same-ending"]}) for head in "ab"]
    questions = [prompt(" one" * 119, image(20 + index), **ids) for index, ids in enumerate(named)]
    before, answers = count(engine, "host", "hits"), []
    for question in questions * 2:
        wipe(engine)
        answers.append(ask(engine, question))
    assert answers[0][0] != answers[1][0] and answers[0][1] == answers[1][1] == 0
    assert answers[2:] == [(answer, 128) for answer, _ in answers[:2]] and count(engine, "host", "hits") == before + 256


def test_new_weights_clear_both_caches(engine):
    ask(engine, QUESTIONS[0])
    flood(engine)
    engine.probe("reload", 1.0)
    counts = Counts(engine)
    ask(engine, QUESTIONS[0])
    assert counts.take() == (1, 1, 0)
