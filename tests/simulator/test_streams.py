"""A non-blocking copy touches the host as late as a card could."""

import pytest
import torch
from torch import Tensor

pytestmark = pytest.mark.usefixtures("strict")


def pinned(value: float) -> Tensor:
    return torch.full((2,), float(value)).pin_memory()


def download(value: float) -> Tensor:
    return pinned(0).copy_(torch.full((2,), float(value), device="npu"), non_blocking=True)


def test_an_upload_reads_a_buffer_that_was_overwritten_too_soon() -> None:
    staging = pinned(1)
    uploaded = staging.to("npu", non_blocking=True)
    staging.fill_(2)
    assert uploaded.tolist() == [2, 2]


def test_launching_an_operator_does_not_free_the_buffer() -> None:
    staging = pinned(1)
    doubled = staging.to("npu", non_blocking=True) * 2
    staging.fill_(2)
    with pytest.raises(RuntimeError, match="overwritten before a synchronisation"):
        doubled.cpu()


def test_a_buffer_is_free_after_its_event() -> None:
    staging = pinned(1)
    uploaded = staging.to("npu", non_blocking=True)
    torch.npu.current_stream().record_event().synchronize()
    staging.fill_(2)
    assert uploaded.tolist() == [1, 1]


def test_a_dropped_buffer_lives_until_it_is_read() -> None:
    uploads = [pinned(value).to("npu", non_blocking=True) for value in range(3)]
    assert torch.stack(uploads)[:, 0].tolist() == [0, 1, 2]


def test_a_download_arrives_with_a_synchronisation() -> None:
    source = torch.ones(2, device="npu")
    result = pinned(0).copy_(source, non_blocking=True)
    source.fill_(2)
    assert result.tolist() == [0, 0]
    torch.npu.synchronize()
    assert result.tolist() == [1, 1]


def test_an_event_covers_only_what_came_before_it() -> None:
    event = torch.npu.Event()
    early = download(1)
    event.record()
    late = download(2)
    event.synchronize()
    assert (early[0], late[0]) == (1, 0)


def test_polling_an_event_completes_a_download() -> None:
    result = download(1)
    event = torch.npu.current_stream().record_event()
    assert (event.query(), result[0].item()) == (False, 0)
    assert (event.query(), result[0].item()) == (True, 1)


def test_waiting_for_one_stream_says_nothing_of_another() -> None:
    side = torch.npu.Stream()
    with torch.npu.stream(side):
        result = download(1)
    torch.npu.current_stream().synchronize()
    assert result[0] == 0
    torch.npu.current_stream().wait_stream(side)
    torch.npu.current_stream().synchronize()
    assert result[0] == 1


def test_an_operator_sees_another_streams_upload_only_after_waiting() -> None:
    side, target = torch.npu.Stream(), torch.zeros(2, device="npu")
    with torch.npu.stream(side):
        target.copy_(pinned(1), non_blocking=True)
    assert target.sum().item() == 0
    torch.npu.current_stream().wait_stream(side)
    assert target.sum().item() == 2


def test_copies_on_one_stream_keep_their_order() -> None:
    assert download(3).to("npu", non_blocking=True).tolist() == [3, 3]


def test_a_copy_made_in_inference_mode_completes_outside_it() -> None:
    with torch.inference_mode():
        result = download(1)
    torch.npu.synchronize()
    assert result[0] == 1
