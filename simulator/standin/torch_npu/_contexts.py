"""ACL contexts. Each thread has its own, and none until it has called `set_device`."""

import threading


class _Context(threading.local):
    is_set = False


context = _Context()
