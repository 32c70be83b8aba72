"""A scheduler that has writes to finish when it is shut down, as one with a connector does."""

import time

from vllm.v1.core.sched.scheduler import Scheduler


class SlowToStop(Scheduler):
    def shutdown(self):
        print("The writes begin.", flush=True)
        time.sleep(30)
        print("The writes end.", flush=True)
