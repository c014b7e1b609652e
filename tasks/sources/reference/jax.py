"""A JAX or Flax model as its own reference."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.tasks.base.locate import factory
from hloflow.tasks.base.model import Oracle, Query
from hloflow.tasks.base.origin import JaxOrigin
from hloflow.tasks.sources.calling.jax_model import JaxModel
from hloflow.tasks.sources.calling.user_model import UserModel, user_model
from hloflow.tasks.sources.reference.module import ModuleOracle


@dataclass(frozen=True)
class JaxOracle(Oracle):
    """JAX gives the outputs. Inner and widened values come from the module that it lowered."""

    origin: JaxOrigin
    lowered: ModuleOracle

    def examples(self) -> Arrays | None:
        with user_model(self.origin.source, self.origin.options) as made:
            examples = JaxModel(made).examples
        real = {n: e for n, e in examples.items() if not isinstance(e, jax.ShapeDtypeStruct)}
        return {name: np.asarray(jax.numpy.asarray(example)) for name, example in real.items()}

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        answers = self.lowered.answer(queries)
        if not self.lowered.fits_whole:
            return answers
        with user_model(self.origin.source, self.origin.options) as made:
            model = JaxModel(made)
            own = jax.device_put(self._restored(made, model.parameters))
            with factory.explained(f"running {made.name} on the validation inputs"):
                for query, answer in zip(queries, answers, strict=True):
                    if not query.wide:
                        outputs = model(own, jax.device_put(query.inputs))
                        answer.update({name: np.asarray(a) for name, a in outputs.items()})
        return answers

    def _restored(self, made: UserModel, own: Arrays) -> Arrays:
        """Each parameter in its saved type, after any rounding for `--dtype`."""
        stored, restored = open_checkpoint(made.checkpoint) if made.checkpoint else {}, {}
        for name, key in self.origin.keys.items():
            array = stock_readers.read(stored[key], key) if stored else np.asarray(own[name])
            rounded = array.astype(dtypes.named(self.lowered.weights[key].dtype).numpy, copy=False)
            if key in self.lowered.quantised:
                rounded = self.lowered.quantised[key].read()
                if stacking := self.origin.lowered.stacked.get(key):
                    rounded = stacking.as_source(rounded)
            restored[name] = rounded.astype(array.dtype, copy=False)
        return restored

    def checksums(self, names: Collection[str] | None = None, last: bool = True) -> dict[str, str]:
        return self.lowered.checksums()
