"""What one step of the sampler asks of a card. These are counts, so they do not depend on this machine."""

from contextlib import nullcontext

import pytest
import torch
from torch_npu import simulation

from rigs.sampling import core, noise_logits, row
from vllm_ascend_cache.sampling.bitmasks import pack

VOCAB = 151_936
TOP_K_AND_P, TOP_P = dict(top_k=20, top_p=0.8), dict(top_p=0.9)


@pytest.fixture(scope="module")
def logits():
    return noise_logits(0, 1, VOCAB, spread=8)


def counted(logits, batch, options):
    on_device, rows = logits.expand(batch, -1).to("npu"), [row(seed, **options) for seed in range(batch)]
    with torch.inference_mode(), simulation.counting() as counts:
        core().sample(on_device, rows)
    return counts


@pytest.mark.parametrize(("options", "num_waits"), [({}, 0), (dict(min_p=0.1), 0), (TOP_K_AND_P, 0), (TOP_P, 1)])
def test_only_top_p_alone_waits_and_little_crosses_the_bus(logits, options, num_waits):
    counts = counted(logits, 32, options)
    assert counts.synchronisations == num_waits
    assert 0 < counts.bytes_to_device + counts.bytes_to_host < 200_000


@pytest.mark.parametrize("options", [{}, TOP_K_AND_P, TOP_P])
def test_more_seeded_rows_take_no_more_launches(logits, options):
    assert 0 < counted(logits, 1, options).launches == counted(logits, 128, options).launches


def test_top_k_reads_less_of_the_devices_memory_than_no_filter(logits):
    assert counted(logits, 4, TOP_K_AND_P).device_bytes < counted(logits, 4, {}).device_bytes / 2


@pytest.mark.parametrize(
    ("options", "num_rows", "most_launches", "most_bytes"),
    [
        (dict(repetition_penalty=1.05), 32, 20, 16_000),
        (dict(repetition_penalty=1.05, frequency_penalty=1, presence_penalty=1.5), 1, 20, 16_000),
        (dict(logit_bias={5: 1.0}), 32, 10, 16_000),
        (dict(grammar=True), 32, 20, 650_000),
        (dict(grammar=True), 1, 20, 32_000),
    ],
)
def test_what_an_option_adds_to_a_decode_step(logits, options, num_rows, most_launches, most_bytes):
    def second_step(rows):
        sampler, on_device = core(), logits.expand(32, -1).to("npu")
        fed = torch.ones(32, dtype=torch.int32, device="npu")
        for position in 0, 1:
            with simulation.counting() as counts:
                sampler.sample(on_device, [one._replace(position=position) for one in rows], inputs=lambda: fed)
        return counts

    def with_option(seed, grammar=False, **fields):
        return row(seed, **TOP_K_AND_P, **fields)._replace(
            request=seed, grammar=pack([seed], VOCAB) if grammar else None
        )

    plain = [row(seed, **TOP_K_AND_P) for seed in range(32)]
    before, after = (
        second_step(plain),
        second_step([with_option(seed, **options) for seed in range(num_rows)] + plain[num_rows:]),
    )
    assert 0 < after.launches - before.launches <= most_launches
    assert after.synchronisations == 0
    assert after.bytes_to_device + after.bytes_to_host - before.bytes_to_device - before.bytes_to_host <= most_bytes


@pytest.mark.parametrize(
    "mask", [dict(min_p=0.4), dict(allowed_token_ids=[3, 5, 90_000]), dict(min_tokens=1, all_stop_token_ids=[3])]
)
@pytest.mark.parametrize("filters", [TOP_K_AND_P, TOP_P, dict(top_k=300, top_p=0.9), dict(top_k=70)], ids=str)
@pytest.mark.parametrize("saturates", [False, True])
def test_mostly_masked_rows_survive_the_cards_sort(logits, mask, filters, saturates):
    rows = [row(seed, logprobs=5, **mask, **filters) for seed in range(3)]
    rows[0] = rows[0]._replace(grammar=pack([3, 5, 777], VOCAB))
    expected = core("processed_logprobs").sample(logits.expand(3, -1), rows)
    with simulation.saturating() if saturates else nullcontext():
        actual = core("processed_logprobs").sample(logits.expand(3, -1).to("npu"), rows)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    torch.testing.assert_close(actual.logprobs.values.cpu().exp(), expected.logprobs.values.exp())
    assert all(len(set(ids[1:])) == 5 for ids in actual.logprobs.token_ids.tolist())


def test_all_logprobs_stay_on_the_ai_core(logits):
    report = core().sample(logits.to("npu"), [row(logprobs=-1)]).logprobs
    assert sorted(report.token_ids[0, 1:].tolist()) == list(range(VOCAB))


def test_top_p_takes_launches_for_each_size_of_nucleus_and_not_for_each_row(logits):
    mixed = logits * torch.tensor([[1], [0.5], [0.01]], dtype=torch.half)
    few, many = (counted(mixed.repeat(times, 1), 3 * times, TOP_P) for times in (1, 8))
    assert few.launches == many.launches > counted(logits, 3, TOP_P).launches
    assert many.synchronisations == 1
