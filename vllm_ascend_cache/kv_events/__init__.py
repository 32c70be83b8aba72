"""What an engine has announced about its blocks, on the device and in the tiers."""
