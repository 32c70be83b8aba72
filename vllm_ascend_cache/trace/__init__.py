"""Request traces: recording, reading and replaying them."""
