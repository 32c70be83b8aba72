"""An OpenAI client with a seed and a pinned system prompt, for a server that `vllm-ascend-cache serve` has started.

python examples/client.py [URL]
"""

import sys

from openai import OpenAI

URL = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1"
SYSTEM = "You answer for the harbour office. Be brief, be polite, and never guess the time of a tide. " * 7


def main() -> None:
    client = OpenAI(base_url=URL, api_key="none")
    model = client.models.list().data[0].id
    for question in ("Where do I moor?", "Is the ferry running?"):
        answer = client.chat.completions.create(
            model=model,
            messages=[{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}],
            seed=1,
            max_tokens=12,
            # For an hour, this request's blocks are evicted only after all those of lower priority.
            extra_body={"vllm_xargs": {"cache_priority": 80, "cache_ttl": 3600}},
        )
        details = answer.usage.prompt_tokens_details
        print(f"{details.cached_tokens if details else 0} tokens were cached. {answer.choices[0].message.content!r}")


if __name__ == "__main__":
    main()
