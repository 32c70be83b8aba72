"""What one step of the sampler asks of a card. These are counts, so they do not depend on this machine."""

import pytest
import torch
from torch_npu import simulation

from rigs.sampling import core, noise_logits, row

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
    assert 0 < counted(logits, 1, options).launches == counted(logits, 128, options).launches <= 40


def test_top_p_takes_launches_for_each_size_of_nucleus_and_not_for_each_row(logits):
    mixed = logits * torch.tensor([[1], [0.5], [0.01]], dtype=torch.half)
    few, many = (counted(mixed.repeat(times, 1), 3 * times, TOP_P) for times in (1, 8))
    assert few.launches == many.launches > counted(logits, 3, TOP_P).launches
    assert many.synchronisations == 1
