"""Encoder outputs in host RAM, behind vLLM's cache of them on the device."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from typing_extensions import override
from vllm.distributed import get_tp_group
from vllm.multimodal.inputs import MultiModalFeatureSpec

from vllm_ascend_cache.adapters.multimodal import ERASURES_OF_STEP, metrics_for, plan_of
from vllm_ascend_cache.adapters.worker.weights import WatchedRunner
from vllm_ascend_cache.multimodal.in_memory import MemoryCache
from vllm_ascend_cache.multimodal.output_names import OutputName
from vllm_ascend_cache.storage.erasures import Erasures

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput

# By request id, the numbers of the inputs to encode.
Scheduled = dict[str, list[int]]
Result = TypeVar("Result")


class EncoderCache:
    """Every rank has one, with its share of the budget, since every rank needs each whole output."""

    def __init__(self, config: "VllmConfig", budget: int, device: torch.device) -> None:
        self._group = get_tp_group()
        self._device = device
        self._metrics = metrics_for(config, "encoder") if self._group.rank_in_group == 0 else None
        self._erasures = Erasures()
        ranks = self._group.world_size
        self.outputs: MemoryCache[OutputName, torch.Tensor] = MemoryCache(
            budget, lambda output: ranks * output.nbytes, self._metrics
        )

    def follow_erasures(self, step: "SchedulerOutput") -> None:
        if erasures := vars(step).get(ERASURES_OF_STEP):
            self._erasures = erasures
            self.outputs.drop(lambda name: name.owner.is_erased(erasures))

    def run(
        self,
        scheduled: Scheduled,
        features_of: Callable[[str], Sequence[MultiModalFeatureSpec]],
        on_device: MutableMapping[str, torch.Tensor],
        encode: Callable[[Scheduled], Result],
    ) -> Result:
        """Fill `on_device` from the host, have `encode` add the rest, and keep copies of those."""
        names = {(request, index): features_of(request)[index] for request in scheduled for index in scheduled[request]}
        wanted = [one.identifier for one in names.values() if one.modality != "prompt_embeds"]
        wanted = [name for name in dict.fromkeys(wanted) if name not in on_device]
        found = self._on_every_rank(wanted, self._find(wanted))
        on_device.update((name, output.to(self._device)) for name, output in found.items())
        if self._metrics and wanted:
            self._metrics.add(queries=len(wanted), hits=len(found))

        rest = {r: [i for i in indices if names[r, i].identifier not in found] for r, indices in scheduled.items()}
        result = encode({request: indices for request, indices in rest.items() if indices})
        for name in wanted:
            if name not in found and isinstance(output := on_device.get(name), torch.Tensor):
                self._keep(OutputName.parse(name), output)
        return result

    def _find(self, identifiers: list[str]) -> dict[str, torch.Tensor]:
        names = {one: name.shared for one in identifiers if (name := OutputName.parse(one)).hits}
        held = self.outputs.get_many(names.values())
        return {identifier: held[name] for identifier, name in names.items() if name in held}

    def _on_every_rank(self, wanted: list[str], found: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The ranks encode together, so one that has lost an output makes it a miss for all."""
        if self._group.world_size == 1 or not wanted:
            return found
        has = torch.tensor([name in found for name in wanted], dtype=torch.int32)
        torch.distributed.all_reduce(has, torch.distributed.ReduceOp.MIN, self._group.cpu_group)
        return {name: found[name] for name, everywhere in zip(wanted, has.tolist(), strict=True) if everywhere}

    def _keep(self, name: OutputName, output: torch.Tensor) -> None:
        is_too_large = self._group.world_size * output.nbytes > self.outputs.budget
        if is_too_large or name.nonce or name.owner.is_erased(self._erasures):
            return
        try:
            copy = torch.empty(output.shape, dtype=output.dtype, device="cpu")
        except (MemoryError, RuntimeError):
            return
        self.outputs.put_many({name: copy.copy_(output)})


class EncodingRunner(WatchedRunner):
    host_encoder_cache: EncoderCache | None = None

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if (plan := plan_of(self.vllm_config)) and plan.encoder_bytes:
            self.host_encoder_cache = EncoderCache(self.vllm_config, plan.encoder_bytes, self.device)

    @override
    def reset_encoder_cache(self) -> None:
        super().reset_encoder_cache()
        self._forget_outputs()

    @override
    def reset_mm_cache(self) -> None:
        super().reset_mm_cache()
        self._forget_outputs()

    @override
    def weights_will_change(self) -> None:
        super().weights_will_change()
        self._forget_outputs()

    def _forget_outputs(self) -> None:
        if self.host_encoder_cache:
            self.host_encoder_cache.outputs.clear()
