"""What release line 0.23 alone needs."""
