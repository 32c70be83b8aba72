"""Refuses, in the front end and by name, the requests that would kill the engine or be served wrongly."""
