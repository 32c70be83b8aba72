"""Caches for what a multimodal model makes of an image or a video: processor outputs and encoder outputs."""
