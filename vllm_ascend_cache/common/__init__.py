"""Helpers that know nothing of caches."""
