import random

from .model import Script


def text(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, 1000) for _ in range(length)]


def ask(length, seed=0, output_tokens=2, **options):
    return Script(text(length, seed), output_tokens, **options)


def next_turn(script, more=5, output_tokens=2):
    said = script.tokens[: script.prompt_length + script.output_tokens]
    return Script(said + text(more, "more"), output_tokens)
