"""Admission: when a waiting request may start."""
