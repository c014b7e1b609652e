"""A PyTorch module as its own reference. This file imports no framework until it is asked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hloflow.spec import digests
from hloflow.spec.dtypes import Arrays
from hloflow.storage.tensors.lazy import as_bytes
from hloflow.tasks.locate import factory
from hloflow.tasks.model import Query, Reference
from hloflow.tasks.read.python.made import Origin


@dataclass(frozen=True)
class TorchReference(Reference):
    origin: Origin
    version: str
    keys: Mapping[str, str] = field(repr=False)
    """The stored weight that each of the module's parameters and buffers is."""
    shipped: Mapping[str, str] = field(repr=False)
    """The type of each stored weight."""
    layers: tuple[str, ...]
    memory: int

    @property
    def description(self) -> str:
        how = "made again by its factory" if factory.is_python(self.origin.source) else "reloaded"
        return f"the module itself, {how} and run eagerly by PyTorch {self.version}"

    @property
    def peak_bytes(self) -> int:
        return self.memory

    def examples(self) -> Arrays | None:
        from hloflow.tasks.read.python.torch_model import TorchModel

        with self.origin.made() as made:
            return TorchModel(made).example_arrays()

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        from hloflow.tasks.read.python.torch_model import TorchModel

        with self.origin.made() as made:
            model = TorchModel(made)
            stored = model.weights(list(self.shipped), self.shipped)
            weights = {slot: stored[key] for slot, key in self.keys.items()}
            with factory.explained(f"running {self.origin.name} on the validation inputs"):
                return model.answers(queries, weights, self.layers, self.origin.name)

    def checksums(self) -> dict[str, str]:
        from hloflow.tasks.read.python.torch_model import TorchModel
        from hloflow.tasks.read.torch.arrays import to_numpy

        with self.origin.made() as made:
            weights = TorchModel(made).weights(list(self.shipped), self.shipped)
            return {key: digests.checksum([as_bytes(to_numpy(w))]) for key, w in weights.items()}
