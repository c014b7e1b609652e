"""A model's weights by name, and the one way to read what a program takes of them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from hloflow.spec.dtypes import Array
from hloflow.spec.wiring import Operand
from hloflow.storage.tensors.lazy import LazyTensor, aligned_empty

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
        """A weight, one layer of a weight that is stacked, or a stack of weights."""
        if operand.count:
            return self._stack([self[name] for name in operand.names])
        tensor = self[operand.name]
        return tensor.read() if operand.index is None else tensor.read_row(operand.index)

    def _stack(self, tensors: Sequence[Tensor]) -> Array:
        stack = aligned_empty((len(tensors), *tensors[0].shape), tensors[0].dtype)
        for number, tensor in enumerate(tensors):
            stack[number] = tensor.read()
        return stack

    def bytes_of(self, operands: Iterable[Operand]) -> int:
        """What the weights among a program's arguments take."""
        taken = ((self[a.names[0]], a) for a in operands if a.kind == "weight")
        return sum(
            t.nbytes * (a.count or 1) // (1 if a.index is None else t.shape[0]) for t, a in taken
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())
