"""The framework's own error in an output of a few numbers, such as a reward model's score.

One number's error is luck: the framework's is under a third of ours in one honest case of five. So
the errors that reach the last stage are dealt again with other signs, and the worst result counts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from hloflow.spec.dtypes import Array, Arrays

FEWEST_ELEMENTS = 16
"""From this size up, an output is a fair sample of its own noise."""

_DRAWS = 16


def unluckiest(run: Callable[[Arrays], Array], taken: Arrays, errors: Mapping[str, Array]) -> Array:
    """The result that is furthest from the true one, with `errors` added to what a stage takes."""
    rng, exact = np.random.default_rng(0), run(taken)

    def drawn() -> Arrays:
        return {
            name: taken[name] + error * rng.choice(np.array([-1, 1], np.float32), error.shape)
            for name, error in errors.items()
        }

    results = (run(taken | drawn()) for _ in range(_DRAWS))
    return max(results, key=lambda result: float(np.linalg.norm(result - exact)))
