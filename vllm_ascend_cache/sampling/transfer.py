"""Host-to-device copies that never wait and never race."""

from functools import lru_cache
from itertools import accumulate

import numpy as np
import numpy.typing as npt
import torch

# Each array of a packed upload starts on a 64-byte boundary, since the 310P mishandles unaligned slices.
_ALIGNMENT = 16


def upload(values: npt.ArrayLike, dtype: npt.DTypeLike, device: torch.device) -> torch.Tensor:
    """Copy through a pinned buffer of its own: one that is reused could still be in flight."""
    host = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def upload_floats(device: torch.device, *arrays: np.ndarray) -> list[torch.Tensor]:
    """Several arrays in one copy, as float32 tensors of the same shapes."""
    *starts, total = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays), initial=0)
    packed = np.zeros(total, np.float32)
    for start, array in zip(starts, arrays, strict=True):
        packed[start : start + array.size].reshape(array.shape)[...] = array
    sent = upload(packed, np.float32, device)
    return [sent[start : start + array.size].view(array.shape) for start, array in zip(starts, arrays, strict=True)]


@lru_cache(maxsize=64)
def constant(values: tuple[float, ...], dtype: type[np.generic], device: torch.device) -> torch.Tensor:
    """Stays on the device. Never write to it."""
    return upload(values, dtype, device)


@lru_cache(maxsize=1024)
def ramp(count: int, step: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """0, `step`, twice `step` and so on, as int32 or int64. Stays on the device. Never write to it."""
    return upload(np.arange(count) * step, np.int32 if dtype == torch.int32 else np.int64, device)
