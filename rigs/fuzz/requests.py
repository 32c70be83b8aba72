"""Requests that would be served, with a few of their fields changed."""

import copy
import itertools
import json
import random
from typing import NamedTuple

from rigs import media
from rigs.fuzz.values import Values

# 140 tokens in every tokenizer here.
TEXT = "1 2 3 4 5 6 7 8 9 0 " * 7
PICTURE = media.as_url(media.image(0, 64, 64, 3))
# Fields that reach the engine as the client wrote them get more turns.
_OPEN = {"vllm_xargs", "kv_transfer_params", "mm_processor_kwargs", "media_io_kwargs", "structured_outputs"}
_OPEN |= {"extra_args", "features", "prompt", "prompt_embeds", "token_ids"}


class Request(NamedTuple):
    route: str
    body: dict
    changes: dict


class Target(NamedTuple):
    # The base model's name, then any adapter's.
    models: list[str]
    vocab: int
    width: int
    # Longer than a block, so that requests share cached blocks with the witness.
    text: str
    # None for a model of text alone.
    picture: str | None


def chat(text, picture=None):
    return media.chat(text, picture) if picture else [{"role": "user", "content": text}]


class Requests:
    def __init__(self, seed, openapi, target):
        self._random, self._target, text = random.Random(seed), target, target.text
        self._values = Values(self._random, openapi["components"]["schemas"], target.vocab, target.width)
        messages = chat(text, target.picture)
        bodies = {
            "/v1/completions": dict(prompt=text, max_tokens=3),
            "/v1/chat/completions": dict(messages=messages, max_tokens=3),
            "/v1/chat/completions/batch": dict(messages=[messages], max_tokens=3),
            "/v1/responses": dict(input=text, max_output_tokens=3),
            "/v1/messages": dict(messages=chat(text), max_tokens=3),
            "/inference/v1/generate": dict(
                token_ids=[20 + index % 200 for index in range(len(text))], sampling_params=dict(max_tokens=3)
            ),
        }
        self._bodies = {route: body for route, body in bodies.items() if route in openapi["paths"]}
        self.fields = {route: self._fields_of(openapi["paths"][route]["post"]) for route in self._bodies}

    def __iter__(self):
        """Without end. Every field of every route has its turn before any has the next."""
        turns = [
            (route, path)
            for route, fields in self.fields.items()
            for path in fields
            for _ in range(4 if path[-1] in _OPEN else 1)
        ]
        turns += [("/v1/chat/completions", None)] * (len(turns) // 8)
        for _ in itertools.count():
            self._random.shuffle(turns)
            yield from itertools.starmap(self._request, turns)

    def _fields_of(self, operation):
        """By path. `sampling_params` is a request of its own."""
        schema = self._values.resolved(operation["requestBody"]["content"]["application/json"]["schema"])
        fields = {(name,): field for name, field in schema["properties"].items()}
        if options := fields.get(("sampling_params",)):
            inner = self._values.resolved(options)["properties"]
            fields |= {("sampling_params", name): field for name, field in inner.items()}
        return fields

    def _request(self, route, path):
        fields, body = self.fields[route], copy.deepcopy(self._bodies[route])
        body |= dict(
            model=self._random.choice(self._target.models), stream=self._random.random() < 0.3 and "batch" not in route
        )
        if self._random.random() < 0.3:
            # So that it is computed, stored, and pushes other blocks off the device.
            body["cache_salt"] = str(self._random.randrange(40))
        paths = self._random.sample(sorted(fields), self._random.choice([0, 0, 1, 2]))
        changes = {one: self._values.of(fields[one], one[-1]) for one in [*paths, *filter(None, [path])]}
        if path is None:
            changes["messages",] = [
                {"role": "user", "content": [self._part() for _ in range(self._random.randint(1, 3))]}
            ]
        if path == ("prompt_embeds",):
            body.pop("prompt", None)
        for (*outer, name), value in sorted(changes.items(), key=lambda change: -len(change[0])):
            (body[outer[0]] if outer else body)[name] = value
        assert "://" not in json.dumps(body), "the server must have nothing to fetch"
        return Request(route, body, {".".join(one): value for one, value in changes.items()})

    def _part(self):
        """The schema's own message parts are too varied for many of them to be valid."""
        choose, values = self._random.choice, self._values
        named = {"uuid": choose(["photo", "other", ""])} if self._random.random() < 0.6 else {}
        embeddings = {"image_embeds": choose(values.tensors), "image_grid_thw": choose(values.grids)}
        parts = [{"type": "text", "text": TEXT}, {"type": "prompt_embeds", "data": choose(values.tensors)}]
        if self._target.picture:
            parts += [{"type": "image_url", "image_url": {"url": choose(values.urls[:7])}, **named}] * 4
            parts += [{"type": "image_url", "image_url": None, **named}]
            parts += [{"type": "video_url", "video_url": {"url": choose(values.urls[-3:])}, **named}]
            parts += [{"type": "image_embeds", "image_embeds": embeddings, **named}]
        return choose(parts)
