"""What release line 0.35 alone needs."""
