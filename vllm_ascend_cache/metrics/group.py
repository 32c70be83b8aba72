"""A set of metrics that one part of the plugin keeps."""

import threading
from collections.abc import Callable, Iterable, Sequence

from vllm_ascend_cache.metrics.publishing import Publisher
from vllm_ascend_cache.metrics.series import Series

PublisherFor = Callable[[Sequence[Series]], Publisher]


class MetricGroup:
    """Its methods take the short names of its series as keywords. Any thread may call them."""

    def __init__(self, series_of: Callable[[str], Series], names: Iterable[str], publisher_for: PublisherFor) -> None:
        self.values: dict[str, float] = dict.fromkeys(names, 0)
        self._publisher = publisher_for(list(map(series_of, self.values)))
        self._lock = threading.Lock()
        self.add()

    def add(self, **amounts: float) -> None:
        with self._lock:
            self._update({name: self.values[name] + amount for name, amount in amounts.items()})

    def set(self, **values: float) -> None:
        with self._lock:
            self._update(values)

    def _update(self, values: dict[str, float]) -> None:
        self.values.update(values)
        self._publisher.publish(tuple(self.values.values()))
