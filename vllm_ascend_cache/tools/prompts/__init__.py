"""From a logged request to the tokens that a server would make of it.

`chat_form` turns any conversation into a body for chat completions, as vLLM does. `tokenizing` renders that.
tests/e2e/agents/test_prompts.py holds the result against each release line's own server.
"""
