"""Brings every way of replacing a running model's weights to one method, which the caches extend."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class WatchedRunner(_Base):
    def weights_will_change(self) -> None:
        pass

    def reload_weights(self, *args: Any, **kwargs: Any) -> Any:
        self.weights_will_change()
        return super().reload_weights(*args, **kwargs)


class WatchedWorker(_Base):
    def update_weights(self, *args: Any, **kwargs: Any) -> Any:
        self.model_runner.weights_will_change()
        return super().update_weights(*args, **kwargs)
