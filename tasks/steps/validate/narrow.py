"""The framework's own error in an output of a few numbers, such as a reward model's score.

One number's error is luck: the framework's is under a third of ours in one honest case of five. So
the errors that reach the last stage are dealt again with other signs, and the worst result counts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from hloflow.spec.dtypes import Array, Arrays
from hloflow.tasks.steps.validate.feed import Feed

FEWEST_ELEMENTS = 16
"""From this size up, an output is a fair sample of its own noise."""

_DRAWS = 16


def unluckiest(
    run: Callable[[Feed], Array], feed: Feed, errors: Mapping[str, Array], exact: Array
) -> Array:
    """The result furthest from `exact`, with `errors` added to the values that `feed` holds."""
    rng = np.random.default_rng(0)

    def drawn() -> Arrays:
        return {
            name: feed.values[name] + error * rng.choice(np.array([-1, 1], np.float32), error.shape)
            for name, error in errors.items()
        }

    results = (run(replace(feed, values=feed.values | drawn())) for _ in range(_DRAWS))
    return max(results, key=lambda result: float(np.linalg.norm(result - exact)))
