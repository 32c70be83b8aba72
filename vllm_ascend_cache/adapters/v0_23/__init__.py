"""Release line 0.23. Line 0.30 has the same generation of model runner and scheduler, and shares much of this."""
