"""What the tests and the benchmarks both use: tiny models, real engines, and a scheduler with no model."""
