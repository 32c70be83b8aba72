"""Our Prometheus series, and their way from the engine's processes to /metrics."""
