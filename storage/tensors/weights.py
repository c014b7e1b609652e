"""A model's weights by name, and the one way to read what a program takes of them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from hloflow.spec.dtypes import Array
from hloflow.spec.wiring import Operand
from hloflow.storage.tensors.lazy import LazyTensor

Tensor = TypeVar("Tensor", bound=LazyTensor, covariant=True)


class Weights(Mapping[str, Tensor]):
    """Nothing is read until a tensor is."""

    _names: Collection[str]

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._names = self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def read(self, operand: Operand) -> Array:
        """A weight, or one layer of a weight that is stacked."""
        tensor = self[operand.name]
        return tensor.read() if operand.index is None else tensor.read_row(operand.index)

    def bytes_of(self, operands: Iterable[Operand]) -> int:
        """What the weights among a program's arguments take."""
        taken = ((self[a.name], a.index) for a in operands if a.kind == "weight")
        return sum(t.nbytes // (1 if index is None else t.shape[0]) for t, index in taken)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())
