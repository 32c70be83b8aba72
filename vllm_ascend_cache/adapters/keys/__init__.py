"""The only writer of salts, block hashes and namespaces."""
