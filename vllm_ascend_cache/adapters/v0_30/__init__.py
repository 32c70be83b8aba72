"""What release line 0.30 does not share with 0.23."""
