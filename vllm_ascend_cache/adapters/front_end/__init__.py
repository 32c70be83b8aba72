"""Cache options, from wherever a client puts them to every request that vLLM makes for that client.

`reading` is their only reader. `routes`, `realtime`, `batch` and `offline` call it before vLLM's own code runs, and
put the result into `request_options.current`. `prompts` writes that into each prompt and each request to the engine.
So a route cannot forget an option: it never has to pass one on.
"""
