"""A JAX or Flax model as its own reference. This file imports no framework until it is asked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.tasks.locate import factory
from hloflow.tasks.model import Query, Reference
from hloflow.tasks.read.python.made import Made, Origin
from hloflow.tasks.reference.module.reference import ModuleReference


@dataclass(frozen=True)
class JaxReference(Reference):
    """JAX gives the outputs. Inner and widened values come from the module that it lowered."""

    origin: Origin
    version: str
    lowered: ModuleReference
    keys: Mapping[str, str] = field(repr=False)
    """The stored weight that each parameter is."""
    shipped: Mapping[str, str] = field(repr=False)
    """The type of each stored weight."""

    @property
    def description(self) -> str:
        if not self.lowered.fits_whole:
            return f"what JAX {self.version} lowered the model to: {self.lowered.description}"
        return (
            f"the model itself, made again by its factory and run by JAX {self.version}; inner "
            "values come from its StableHLO on stock XLA"
        )

    @property
    def peak_bytes(self) -> int:
        return self.lowered.peak_bytes

    def examples(self) -> Arrays | None:
        import jax

        from hloflow.tasks.read.python.jax_model import JaxModel

        with self.origin.made() as made:
            examples = JaxModel(made).examples
        real = {n: e for n, e in examples.items() if not isinstance(e, jax.ShapeDtypeStruct)}
        return {name: np.asarray(jax.numpy.asarray(example)) for name, example in real.items()}

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        import jax

        from hloflow.tasks.read.python.jax_model import JaxModel

        answers = self.lowered.answer(queries)
        if not self.lowered.fits_whole:
            return answers
        with self.origin.made() as made:
            model = JaxModel(made)
            own = jax.device_put(self._restored(made, model.parameters))
            with factory.explained(f"running {self.origin.name} on the validation inputs"):
                for query, answer in zip(queries, answers, strict=True):
                    if not query.wide:
                        outputs = model(own, jax.device_put(query.inputs))
                        answer.update({name: np.asarray(a) for name, a in outputs.items()})
        return answers

    def _restored(self, made: Made, own: Arrays) -> Arrays:
        """Each parameter in its saved type, after any rounding for `--dtype`."""
        stored, restored = open_checkpoint(made.checkpoint) if made.checkpoint else {}, {}
        for name, key in self.keys.items():
            array = stock_readers.read(stored[key], key) if stored else np.asarray(own[name])
            rounded = array.astype(dtypes.named(self.shipped[key]).numpy, copy=False)
            restored[name] = rounded.astype(array.dtype, copy=False)
        return restored

    def checksums(self) -> dict[str, str]:
        return self.lowered.checksums()
