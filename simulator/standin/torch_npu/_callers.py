"""Decides who is held to the rules that stock vLLM and vllm-ascend themselves break."""

import sys
from types import FrameType

import torch

HELD_PACKAGE = "vllm_ascend_cache"
_GO_BETWEENS = {"torch", "torch_npu", "acl"}

everyone_is_held = False


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def caller_is_held() -> bool:
    if everyone_is_held:
        return True
    frame: FrameType | None = sys._getframe()
    while frame and _package(frame) in _GO_BETWEENS:
        frame = frame.f_back
    return frame is not None and _package(frame) == HELD_PACKAGE


_library = torch.library.Library("npu_standin", "IMPL")
_library.impl("caller_is_held", caller_is_held, "CompositeImplicitAutograd")
