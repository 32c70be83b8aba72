"""What one seed gives the simulation besides plain generation: media, pooling, and hits inside a block."""

import random

from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from rigs.scheduler import LINE
from rigs.simulation.engine import BLOCK

# Any one item fits the encoder's cache and its budget for a step. Most pairs do not.
ENCODER_TOKENS = 2 * BLOCK
# Tokens of text between two items, as the markers that real processors put there.
_GAP = 2


class Inputs:
    def __init__(self, seed, setup):
        self._rng = rng = random.Random(f"inputs {seed}")
        self.has_media = rng.random() < 0.25
        self.is_pooling = rng.random() < 0.15 and not setup.num_drafts
        # Prompts that share a prefix have the same items in it.
        self._places, offset = [], rng.randrange(2 * BLOCK)
        for _ in range(6):
            self._places.append(PlaceholderRange(offset, rng.randint(BLOCK - 3, ENCODER_TOKENS)))
            offset += self._places[-1].length + _GAP
        has_units = random.Random(f"units {seed}").random() < 0.4 and setup.layout != "dense" and LINE != "0.23"
        self.unit = BLOCK // 2 if has_units else BLOCK

    @property
    def engine_options(self):
        units = {"hash_block_size": self.unit} if self.unit < BLOCK else {}
        return dict(pooling=self.is_pooling, encoder_tokens=ENCODER_TOKENS * self.has_media, **units)

    def offsets(self):
        """How far a prompt may end from the end of a block."""
        return [-1, 0, 1, 5] if self.unit == BLOCK else [-1, 0, 1, self.unit, self.unit + 1, self.unit + 5]

    def lengthened(self, prompt, longest):
        """A pooling input may take up the model's whole length."""
        is_full = self.is_pooling and self._rng.random() < 0.3
        return prompt + [5] * (longest - len(prompt)) if is_full else prompt

    def media_of(self, prompt):
        """The same items for the same prompt. An item is named after the tokens in its place."""
        if not self.has_media or prompt[0] % 4 == 0:
            return []
        places = [place for place in self._places if place.offset + place.length + _GAP <= len(prompt)]
        names = (str(prompt[place.offset : place.offset + place.length]) for place in places)
        return [MultiModalFeatureSpec({}, "image", name, place) for name, place in zip(names, places, strict=True)]
