"""Entries as files in a directory, which several hosts may share."""
