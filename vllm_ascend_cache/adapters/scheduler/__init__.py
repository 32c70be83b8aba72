"""One scheduler class, and the plain objects that it calls. Start with `scheduler.py`."""
