"""Runs, on the device, the parts of the worst step that vllm-ascend's memory profile leaves out.

No part talks to another rank, so a rank that runs out of memory cannot leave the others waiting.
"""
