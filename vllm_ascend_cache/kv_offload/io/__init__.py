"""The threads that move bytes between host slots and storage. They take jobs, post completions, and own no block."""
