"""What a 310P cannot do fails on the stand-in."""

import types
from collections.abc import Callable

import pytest
import torch
import torch_npu
from torch import Tensor
from torch_npu import simulation


def floats() -> Tensor:
    return torch.tensor([3.0, 1.0, 2.0], device="npu")


def indices(*values: int) -> Tensor:
    return torch.tensor(values, device="npu")


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, device="npu")


DISTRUSTED: dict[str, Callable[[], object]] = {
    "exponential_": lambda: floats().exponential_(),
    "uniform_": lambda: torch.rand(3, device="npu"),
    "normal_": lambda: torch.randn(3, device="npu"),
    "multinomial": lambda: floats().multinomial(1),
    "searchsorted": lambda: torch.searchsorted(floats(), floats()),
    "topk": lambda: floats().topk(2),
    "argmax": lambda: indices(1, 2).argmax(),
    "cumsum": lambda: indices(1, 2).int().cumsum(0),
    "index_fill_": lambda: floats().index_fill_(0, indices(1), 0),
    "index_copy_": lambda: floats().index_copy_(0, indices(2, 1, 0).int(), floats()),
    "index_put": lambda: floats().__setitem__(indices(1), 0),
}
SLOW: list[tuple[str, Callable[[], object]]] = [
    ("copy_", lambda: indices(1).float()),
    ("copy_", lambda: floats().long()),
    ("floor_divide", lambda: indices(5) // 2),
    ("div", lambda: indices(5).div(2, rounding_mode="floor")),
    ("floor_divide", lambda: indices(5).int() // 2),
    ("div", lambda: indices(5).int().div(2, rounding_mode="floor")),
    ("gt", lambda: floats().half() > -65000.0),
    ("gt", lambda: floats().float() > 0.1),
    ("sum", lambda: indices(5).int().sum(dtype=torch.int32)),
    ("bitwise_and", lambda: indices(5).byte() & 1),
    ("remainder", lambda: indices(5) % 2),
    ("constant_pad_nd", lambda: torch.nn.functional.pad(indices(5), (0, 1))),
    ("amax", lambda: indices(5).amax()),
    ("masked_fill", lambda: indices(5).masked_fill(indices(5) > 0, 1)),
    ("gather", lambda: zeros(2, 3, 4).gather(1, zeros(2, 1, 4).int())),
    ("gather", lambda: zeros(2, 48_000).gather(1, zeros(2, 1001).int())),
    ("scatter", lambda: zeros(3, 48_000).scatter_(1, zeros(3, 1).int(), 1.0)),
    ("scatter", lambda: zeros(2, 16).scatter_add_(1, zeros(2, 1).int(), zeros(2, 1))),
]


def as_part_of(module: str, function: Callable[[], object]) -> Callable[[], object]:
    return types.FunctionType(function.__code__, function.__globals__ | {"__name__": module})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "make",
    [
        lambda dtype: torch.zeros(2, dtype=dtype, device="npu"),
        lambda dtype: torch.zeros(2, dtype=dtype).to("npu"),
        lambda dtype: floats().to(dtype),
        lambda dtype: floats().sum(dtype=dtype),
        lambda dtype: torch.zeros(4, device="npu").view(dtype).neg(),
    ],
)
def test_missing_dtypes_are_refused(make: Callable[[torch.dtype], Tensor], dtype: torch.dtype) -> None:
    with pytest.raises(RuntimeError, match="The 310P has no"):
        make(dtype)


def test_a_bfloat16_checkpoint_loads_into_float16() -> None:
    weight = torch.empty(2, dtype=torch.float16, device="npu").copy_(torch.tensor([1, 2], dtype=torch.bfloat16))
    assert weight.tolist() == [1, 2]


def test_device_tensors_can_be_printed() -> None:
    assert repr(floats()) == "tensor([3., 1., 2.], device='npu:0')"


@pytest.mark.parametrize("name", DISTRUSTED)
def test_distrusted_operators_are_refused_only_to_the_product(name: str) -> None:
    as_part_of("vllm_ascend.sample", DISTRUSTED[name])()
    with pytest.raises(RuntimeError, match=f"Do not use .*{name}"):
        as_part_of("vllm_ascend_cache.sampling", DISTRUSTED[name])()


@pytest.mark.parametrize(("name", "call"), SLOW)
def test_what_leaves_the_ai_core_or_transposes_is_refused_only_to_the_product(name, call) -> None:
    call()
    with simulation.strict(), pytest.raises(RuntimeError, match=f"Do not use {name}.*(AICPU|transposes)"):
        call()


@pytest.mark.parametrize(("length", "num_pads"), [(16, 0), (20, 12), (2049, 2047)])
def test_a_descending_sort_puts_its_pads_above_minus_infinity(length: int, num_pads: int) -> None:
    row = torch.full((length,), -torch.inf)
    row[7] = 1
    values, order = row.to("npu").sort(descending=True)
    assert order[0].item() == 7
    assert (order >= length).sum().item() == values[1:].isfinite().sum().item() == num_pads
    assert row.to("npu").clamp(min=-1e38).sort(descending=True).indices.max().item() == length - 1


def test_frames_inside_torch_do_not_hide_the_product() -> None:
    with pytest.raises(RuntimeError, match="uniform_"):
        as_part_of("vllm_ascend_cache", lambda: torch.nn.init.uniform_(floats()))()


def test_stock_code_is_not_held_when_the_product_calls_it() -> None:
    best = as_part_of("vllm_ascend_cache", lambda: DISTRUSTED["topk"]())()
    assert best.values.tolist() == [3, 2]


def test_strict_holds_any_caller_until_it_ends() -> None:
    with simulation.strict(), pytest.raises(RuntimeError, match="topk"):
        floats().topk(1)
    assert floats().topk(1).values.item() == 3


@pytest.mark.usefixtures("strict")
def test_the_trusted_forms_are_allowed() -> None:
    assert floats().argmax().item() == 0
    assert floats().sort().values.cumsum(0).tolist() == [1, 3, 6]
    assert indices(1, 2).int().cumsum(0, dtype=torch.int32).tolist() == [1, 3]
    assert torch.where(floats() > 1, floats(), 0.0).tolist() == [3, 0, 2]
    assert (indices(5).int() // indices(2).int()).float().item() == 2
    assert (floats().half() > -64992.0).all()
    assert not (floats().half() <= -65000.0).any()
    assert zeros(2, 48_000).gather(1, zeros(2, 1000).int()).shape == (2, 1000)
    assert zeros(3, 16).scatter_(1, zeros(3, 1).int(), 1.0).sum().item() == 3
    assert torch.rand(3).topk(2).values.shape == (2,)


@pytest.mark.usefixtures("strict")
def test_vendor_operators_are_exempt_whatever_they_use_inside() -> None:
    key = torch.ones(1, 1, 16, dtype=torch.float16, device="npu")
    caches = torch.zeros(2, 2, 1, 16, 16, dtype=torch.float16, device="npu")
    torch_npu._npu_reshape_and_cache(key, key, *caches, indices(17))
    assert caches[0, 1, 0, 1].tolist() == [1] * 16


@pytest.mark.parametrize(
    "read",
    [
        lambda: floats().gather(0, indices(3)),
        lambda: floats().gather(0, indices(-1)),
        lambda: floats().index_select(0, indices(3)),
        lambda: floats().scatter(0, indices(3), 0.0),
        lambda: floats()[indices(3)],
        lambda: torch.embedding(floats()[:, None], indices(3)),
    ],
)
def test_an_index_out_of_range_is_an_error(read: Callable[[], Tensor]) -> None:
    with pytest.raises((IndexError, RuntimeError), match=r"out of (DATA )?(range|bounds)"):
        read()


def test_rotary_operators_pair_only_halves() -> None:
    x = torch.ones(1, 1, 1, 128, dtype=torch.float16, device="npu")
    with pytest.raises(RuntimeError, match="only 'half'"):
        torch_npu.npu_apply_rotary_pos_emb(x, x, x, x, rotary_mode="interleave")
    with pytest.raises(RuntimeError, match="only 'half'"):
        torch_npu.npu_rotary_mul(x, x, x, rotary_mode="interleave")


def test_host_and_device_operands_do_not_mix() -> None:
    with pytest.raises(RuntimeError, match="device"):
        floats() + torch.ones(3)


def test_generators_keep_all_64_bits_of_a_seed() -> None:
    low, high = (torch.Generator("npu").manual_seed(seed) for seed in (1, 2**63 + 1))
    assert high.initial_seed() == 2**63 + 1
    assert floats().uniform_(generator=low).tolist() != floats().uniform_(generator=high).tolist()
