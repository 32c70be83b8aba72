"""Tensors that a client has made, as embeddings or as the `features` of a token request, can end the engine.

Only a model's own code knows what it takes. So the workers try such a request before the engine is given it.
"""
