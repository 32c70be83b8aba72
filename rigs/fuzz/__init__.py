"""Sends a server seeded requests that are built from its own OpenAPI schema, beside one whose answer is known."""
