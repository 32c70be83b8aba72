"""The parts of `benchmarks.latency`: a model of the chip, the users, the server between them, and the figures."""
