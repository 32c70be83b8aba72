"""The caches of a deployment as replay models them, with the eviction code of the server."""
