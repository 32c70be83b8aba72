"""Has the fixes look at a model's layers once they are loaded, whichever runner the worker has."""

from typing import TYPE_CHECKING, Any

from typing_extensions import override

from vllm_ascend_cache.upstream_fixes import table
from vllm_ascend_cache.upstream_fixes.table import Place

if TYPE_CHECKING:
    from vllm_ascend._310p.worker_310p import NPUWorker310 as _Worker
else:
    _Worker = object


class CheckingWorker(_Worker):
    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        table.install(Place.BEFORE_LAYERS)
        super().load_model(*args, **kwargs)
        table.install(Place.LAYERS, self.get_model(), self.vllm_config)
