"""Bugs of the 310P's workers and model runners."""
