"""KV blocks outside the device: what the scheduler and the workers both know of them."""
