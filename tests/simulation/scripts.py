import random

import torch
from vllm.multimodal import inputs

from .model import Script


def text(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, 1000) for _ in range(length)]


def ask(length, seed=0, output_tokens=2, **options):
    return Script(text(length, seed), output_tokens, **options)


def image(identifier, pixels, at=18, tokens=4):
    """With `pixels=None`, the scheduler gets only the identifier."""
    data = None
    if pixels is not None:
        tensor = torch.full((3, 2, 2), float(pixels))
        element = inputs.MultiModalFieldElem(data=tensor, field=inputs.MultiModalBatchedField())
        data = inputs.MultiModalKwargsItem({"pixel_values": element})
    return inputs.MultiModalFeatureSpec(
        data, "image", identifier, inputs.PlaceholderRange(at, tokens)
    )


def next_turn(script, more=5, output_tokens=2):
    said = script.tokens[: script.prompt_length + script.output_tokens]
    return Script(said + text(more, "more"), output_tokens)
