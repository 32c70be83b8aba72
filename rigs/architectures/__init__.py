"""A tiny model of each architecture, in the form that its makers publish, with transformers' answers as the reference.

Each public function of `decoders`, `multimodal` and `poolers` saves one in a directory and returns a `Tiny`.
"""
