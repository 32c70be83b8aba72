"""The tiers' real threads, run one at a time on a simulated clock."""

import heapq
import itertools
import threading
from collections import deque
from math import inf
from queue import Empty

from vllm_ascend_cache.kv_offload.io.runtime import Runtime


class _Stopped(BaseException):
    pass


class _Task:
    def __init__(self):
        self.turn = threading.Lock()
        self.turn.acquire()
        # Counts its waits, so that a timeout does not end a later one.
        self.num_waits = 0


class SimulatedRuntime(Runtime):
    """A thread runs until it waits for a queue or for time. Time passes only while the creating thread waits."""

    def __init__(self):
        self._now = 0.0
        self._main = self._running = _Task()
        self._tasks = []
        self._agenda = []
        self._order = itertools.count()
        self._is_stopped = False
        self._failure = None

    def now(self):
        return self._now

    def unix_time(self):
        return 1.8e9 + self._now

    def new_queue(self):
        return _Queue(self)

    def start_thread(self, name, target):
        task = _Task()

        def run():
            task.turn.acquire()
            try:
                if not self._is_stopped:
                    target()
            except _Stopped:
                pass
            except BaseException as error:
                self._failure = error
            task.num_waits += 1
            if not self._is_stopped:
                self._hand_over()

        thread = threading.Thread(target=run, name=name, daemon=True)
        self._tasks.append((task, thread))
        self.wake(task)
        thread.start()

    def sleep(self, seconds):
        self.wait(seconds)

    @property
    def running(self):
        return self._running

    def wake(self, task, delay=0.0):
        heapq.heappush(self._agenda, (self._now + delay, next(self._order), task, task.num_waits))

    def wait(self, timeout):
        """Until `wake`, or the timeout. An exception in another thread is raised in the creating one."""
        task = self._running
        if timeout < inf:
            self.wake(task, timeout)
        self._hand_over()
        task.turn.acquire()
        task.num_waits += 1
        if self._is_stopped:
            raise _Stopped
        if task is self._main and self._failure:
            raise self._failure

    def stop(self):
        self._is_stopped = True
        for task, thread in self._tasks:
            if thread.is_alive():
                task.turn.release()
            thread.join()

    def _hand_over(self):
        while True:
            time, _, task, num_waits = heapq.heappop(self._agenda)
            if num_waits == task.num_waits:
                self._now, self._running = time, task
                task.turn.release()
                return


class _Queue:
    def __init__(self, runtime):
        self._runtime = runtime
        self._items = deque()
        self._waiting = deque()

    def empty(self):
        return not self._items

    def put(self, item):
        self._items.append(item)
        if self._waiting:
            self._runtime.wake(self._waiting.popleft())

    def get(self, timeout=inf):
        deadline = self._runtime.now() + timeout
        while not self._items:
            task = self._runtime.running
            self._waiting.append(task)
            self._runtime.wait(deadline - self._runtime.now())
            if task in self._waiting:
                self._waiting.remove(task)
                raise Empty
        return self._items.popleft()
