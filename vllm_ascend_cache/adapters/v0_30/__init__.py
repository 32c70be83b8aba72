"""What release line 0.30 alone needs."""
