"""Bytes under keys, on a disk or in Valkey. It knows nothing of KV."""
