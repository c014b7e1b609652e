"""The sizes of chunk and cache that a language model is compiled for. Pure arithmetic."""

from hloflow.spec.generation import DecoderStep

DEFAULT_CONTEXT = 2048

LONGEST_WHOLE = 256
"""A context of up to this many tokens needs no chunks."""

_LARGE, _SMALL, _LEAST_LARGE = 256, 16, 32
_SHORTEST_CACHE, _GROWTH = 512, 4
_MOST_SCORES = 1 << 28
"""Of one chunk's attention, over all heads: 1 GiB in f32."""


def cache_lengths(context: int, width: int) -> list[int]:
    """Attention is about a sixth of a layer's work once a cache is as long as the model is wide.

    Below that, a shorter cache would save too little to be worth its compiles and its checks.
    """
    lengths, length = [], _SHORTEST_CACHE
    while 3 * length <= 2 * context:
        lengths += [length] if min(_GROWTH * length, context) > width else []
        length *= _GROWTH
    return [*lengths, context]


def ring_for(window: int) -> int:
    """A chunk is written before it is read, so its first token's window must survive that."""
    return window + _LARGE


def long_steps_for(context: int, width: int, heads: int) -> list[DecoderStep]:
    """`heads` counts those of the whole batch. Only a short prompt gains from the small chunk."""
    found = []
    for number, slots in enumerate(cache_lengths(context, width) if heads else [context]):
        large = _LARGE
        while large > _LEAST_LARGE and heads * large * slots > _MOST_SCORES:
            large //= 2
        found += [
            DecoderStep.long(n, slots) for n in ((large, 1) if number else (large, _SMALL, 1))
        ]
    return found
