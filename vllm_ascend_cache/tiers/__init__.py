"""KV tiers behind the device: host RAM, a disk and a shared store. docs/tiers.md has the picture."""
