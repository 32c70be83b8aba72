"""Keeps each request's hashes true to the weights, the adapter and the erasures that decide its KV."""

from collections.abc import Callable, Iterable

from vllm.config import VllmConfig
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.keys import salts
from vllm_ascend_cache.adapters.keys.lora_keys import LoRAKeys
from vllm_ascend_cache.upstream import our_config


class RequestKeys:
    def __init__(
        self, config: VllmConfig, keep_off_tiers: Callable[[Request], None], stop_caching: Callable[[Request], None]
    ) -> None:
        self.weight_versions = versions = our_config.weight_versions(config)
        self.lora = LoRAKeys(config, versions, keep_off_tiers, stop_caching)
        self._num_weight_changes = versions.num_weight_changes
        self._num_reloads = 0

    @property
    def has_new_weights(self) -> bool:
        return self.weight_versions.num_weight_changes != self._num_weight_changes

    def follow_new_weights(self, unstarted: Iterable[Request]) -> None:
        """The device keeps an encoder's outputs under their items' identifiers, so items get new ones from now on.

        A reset of that cache would take outputs from under running requests.
        """
        self._num_weight_changes = self.weight_versions.num_weight_changes
        self._num_reloads += 1
        for request in unstarted:
            salts.rename_media(request, str(self._num_reloads))

    def name_media(self, request: Request) -> None:
        """For a new request, and for more input to a streamed one."""
        if request.mm_features and self._num_reloads:
            salts.rename_media(request, str(self._num_reloads))
            salts.rehash(request)

    def add(self, request: Request, erased_at: int) -> None:
        """`erased_at` is the time of the last erasure of its salt, or 0."""
        if erased_at:
            salts.add_erasure(request, erased_at)
        self.lora.add(request)
