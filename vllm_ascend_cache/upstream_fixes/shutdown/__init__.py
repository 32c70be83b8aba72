"""Gives a stopping engine the time to write its queued blocks to the disk and the store.

vLLM has one timeout for two things: how long requests may go on, and how long the engine may live. At 0 it aborts the
requests, as we want, and kills the engine at once. So the timeout stays 0, and whoever would kill the engine waits.
"""
