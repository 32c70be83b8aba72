"""A worker reads an adapter's files in a step, and again after each eviction. If that fails, the engine ends.

If the files have changed, a request goes on with other weights than those that its KV came from. Here such a request
fails alone. The worker runs the step without the adapter, the scheduler discards what that gave, and the front end
tells the client why.
"""
