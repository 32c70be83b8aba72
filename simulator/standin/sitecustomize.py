"""Run by every Python that `simulator/run` starts, so it imports nothing heavy."""

import gc

import standin_guest

standin_guest.install()

# Importing vLLM makes millions of objects that never die, and by default Python examines them again and again.
gc.set_threshold(50_000, 20, 20)
