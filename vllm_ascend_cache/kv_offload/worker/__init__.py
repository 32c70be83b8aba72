"""Copies between the device and the host tier. This runs in each worker."""
