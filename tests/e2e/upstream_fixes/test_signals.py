"""An engine's handler of a second signal can run in the middle of its handler of the first."""

import inspect
import threading

import pytest

from vllm_ascend_cache.upstream_fixes import table


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_second_signal(stock):
    from vllm.v1.engine.utils import SignalCallback

    table.install(table.Place.ENGINE_CORE)
    trigger = inspect.unwrap(SignalCallback.trigger) if stock else SignalCallback.trigger
    woken = threading.Event()
    callback = SignalCallback(woken.set)
    wake_waiters = callback._event._cond.notify_all
    callback._event._cond.notify_all = lambda: (trigger(callback), wake_waiters())

    handler = threading.Thread(target=trigger, args=[callback], daemon=True)
    handler.start()
    assert woken.wait(0.5 if stock else 60) != stock
