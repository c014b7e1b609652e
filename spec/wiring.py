"""How a function's stages connect."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from pydantic import Field, PositiveInt

from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.signature import Record, TensorSpec, optional

F = TypeVar("F", bound=Any)
"""A function, whether or not it has been cut into stages."""

NUMBER = "{}"
"""In the name of a stack of weights, it stands where each has its number."""


class Operand(Record):
    """Where an argument's value comes from."""

    kind: Literal["input", "weight", "value"]
    """One of the function's inputs, a stored weight, or an output of an earlier stage."""
    name: str
    index: int | None = None
    """For a weight stacked by layer: the argument is `weight[index:index + 1]`."""
    count: PositiveInt | None = optional()
    """For so many weights, such as a layer's experts, stacked along a new first axis. Their names
    have a number from 0 where `name` has `{}`."""

    @property
    def names(self) -> list[str]:
        """Its own, or those of the weights that it stacks."""
        if self.count is None:
            return [self.name]
        return [self.name.replace(NUMBER, str(number)) for number in range(self.count)]

    @property
    def key(self) -> tuple[str, str, int | None]:
        """The same as a plain tuple, which is quicker to hash."""
        return self.kind, self.name, self.index


class Layer(Record):
    """A layer of the source, bounded by the probes of its main input and output."""

    name: str
    input: str
    output: str


class Stage(Record):
    """One call of one program."""

    name: str
    """The source's name for the layers in it, where there is one."""
    program: str
    """The digest that names the program; identical layers share it."""
    arguments: tuple[Operand, ...]
    outputs: tuple[TensorSpec, ...]
    """Named by their probe where the source can report them, and `%N` otherwise."""

    @property
    def weights(self) -> dict[int, Operand]:
        """The arguments that are weights, by position."""
        return {position: a for position, a in enumerate(self.arguments) if a.kind == "weight"}

    @property
    def weight_names(self) -> list[str]:
        return [name for operand in self.weights.values() for name in operand.names]

    @property
    def takes(self) -> list[str]:
        """The names of the earlier stages' values among its arguments."""
        return [a.name for a in self.arguments if a.kind == "value"]

    @property
    def makes(self) -> list[str]:
        return [spec.name for spec in self.outputs]


class Length(Record):
    """A sequence length that a caller's inputs may fall short of."""

    inputs: dict[str, int]
    """The inputs whose last axis it is, and the value that pads each."""
    outputs: dict[str, tuple[int, ...]]
    """The axes of each output that are trimmed again."""


Allowance = Literal["padding", "splitting"]


class Dimension(Record):
    """One of a function's named `sizes`, and the axes that have that size."""

    name: str
    inputs: dict[str, tuple[int, ...]]
    outputs: dict[str, tuple[int, ...]]
    checked_at: int
    """The other size at which the source is run, to see what a call may do."""
    allows: Allowance | None = None
    """What validation showed. With `padding`, zeros after a shorter input change no answer. With
    `splitting`, no row affects another, so a call may be padded with any rows, or divided."""


def other_size(full: int) -> int:
    """A size to compare `full` with. The first and the last rows of that many don't overlap."""
    return 2 if full == 1 else min(full // 2, max(3 * full // 8, 2) | 1)


class TextInputs(Record):
    """Where an export's `prefill` or `decode` takes its text, by the names of its inputs."""

    tokens: str
    positions: str | None = None
    length: str | None = None
    """It takes the number of real tokens in each row."""
    mask: str | None = None
    logits: str
    """An output."""
    context: int
    """The most tokens that its state holds."""


Role = Literal["plain", "forward", "prefill", "chunk", "decode"]
"""What a function is for. All but `plain` are those of a language model that generates.

`forward` gives the logits of a whole text, and `prefill` gives the state after it as well. `chunk`
takes several more tokens into that state, and `decode` takes one.
"""


class State(Record):
    """An output that is carried to the next call, where an input takes it."""

    name: str
    holds: Literal["keys", "values", "compressed", "recurrent", "other"]
    """`compressed` has an entry for each `group` of tokens that the mask keeps. `recurrent` has no
    slots: it is a recurrence's state, a convolution's history or a group that isn't full yet. Of
    an export's state, nothing is known: it is `other`, and has no axes."""
    batch_axis: int = 0
    input: str | None = optional()
    """The input that takes it, here or in another function, if that has another name."""
    in_place: bool = optional(True)
    """Whether the stage that makes it reuses that input's memory."""
    slot_axis: int | None = None
    """The axis that has a place for each token, if there is one."""
    start: Literal["zeros"] = "zeros"
    """What it is before the first token."""
    group: int | None = optional()
    """How many tokens share a place, if several do."""
    ring: int | None = optional()
    """For a sliding window, the most places that it has. A token's is its slot modulo this."""

    @property
    def key(self) -> str:
        """What all the functions that share it call it: the name of the input."""
        return self.input or self.name

    @property
    def by_token(self) -> bool:
        """Whether a token changes only its own place, and so can be taken in again."""
        return self.holds in ("keys", "values")

    def with_slots(self, spec: TensorSpec, slots: int) -> TensorSpec:
        slots = min(-(-slots // (self.group or 1)), self.ring or slots)
        sizes = (slots if axis == self.slot_axis else n for axis, n in enumerate(spec.shape))
        return spec.replace(shape=tuple(sizes))


class Head(Record):
    """The last stages, which make each token's logits from that token's hidden state alone."""

    stage: int
    """The number of the first."""
    input: str
    """The earlier stage's output that they take."""


class StagedFunction(Record):
    """A function as stages that run in order."""

    role: Role = "plain"
    sizes: dict[str, int] = Field(default_factory=dict)
    """For a language model: its `batch`, the `tokens` of a call, and its state's `slots`. For an
    export, its symbolic dimensions."""
    size_of: str | None = optional()
    """The function that this is a smaller size of."""
    dimensions: tuple[Dimension, ...] = optional(())
    text: TextInputs | None = optional()
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    stages: tuple[Stage, ...]
    results: tuple[str, ...]
    """The stage output that each of `outputs` is."""
    state: tuple[State, ...] = optional(())
    head: Head | None = optional()
    lengths: tuple[Length, ...] = optional(())
    ignored: tuple[tuple[int | None, ...], ...] = optional(())
    """The shapes of arguments that the source took and didn't use. Their names weren't kept."""

    @property
    def carried(self) -> dict[str, State]:
        """Its state, by name."""
        return {each.name: each for each in self.state}

    @property
    def state_inputs(self) -> set[str]:
        return {each.key for each in self.state} & {spec.name for spec in self.inputs}

    @property
    def state_outputs(self) -> dict[str, str]:
        """For each output that is state, its `key`. A function may also only read some."""
        made = {spec.name for spec in self.outputs}
        return {each.name: each.key for each in self.state if each.name in made}

    @property
    def sequential(self) -> bool:
        """Whether its state must take in each token exactly once, and in order."""
        return not all(each.by_token for each in self.state)

    @property
    def identity(self) -> dict[str, Any]:
        """What it computes, as stored digests cover it. The rest only describes that."""
        described = {"role", "sizes", "dimensions", "state", "head"}
        wiring = self.model_dump(mode="json", exclude=described)
        if self.text or any(each.in_place for each in self.state):
            wiring["cache"] = [f"{s.input}={s.name}" if s.input else s.name for s in self.state]
        return wiring

    @property
    def weights(self) -> list[str]:
        """Their names, in order of first use."""
        return list(dict.fromkeys(name for stage in self.stages for name in stage.weight_names))

    @property
    def values(self) -> dict[str, str]:
        """By the name of each output, the stage output that it is."""
        return {spec.name: value for spec, value in zip(self.outputs, self.results, strict=True)}

    def updates(self, stage: Stage) -> dict[int, int]:
        """For each of a stage's arguments that is state, the position of its updated value."""
        inputs = {each.name: each.key for each in self.state if each.in_place}
        made = {inputs[spec.name]: p for p, spec in enumerate(stage.outputs) if spec.name in inputs}
        taken = enumerate(stage.arguments)
        return {p: made[a.name] for p, a in taken if a.kind == "input" and a.name in made}

    def by_state(self, stages: range) -> Iterator[range]:
        """These stages in the smallest groups that share no state."""
        state = set(self.carried)
        touched = [state & {*(a.name for a in s.arguments), *s.makes} for s in self.stages]
        last = {name: number for number, names in enumerate(touched) for name in names}
        start = end = stages.start
        for number in stages:
            end = max(end, number, *(last[name] for name in touched[number]))
            if number == end:
                yield range(start, end + 1)
                start = end + 1


def find_head(function: StagedFunction, hidden: Collection[str]) -> Head | None:
    """The stages after the last that updates state, if they take one of the `hidden` values."""
    stages = function.stages
    first = next((n + 1 for n in reversed(range(len(stages))) if function.updates(stages[n])), 0)
    taken = {a.name for stage in stages[first:] for a in stage.arguments if a.kind != "weight"}
    taken -= {name for stage in stages[first:] for name in stage.makes}
    rows = function.sizes.get("batch"), function.sizes.get("tokens")
    for spec in (spec for stage in stages[:first] for spec in stage.outputs):
        if taken == {spec.name} and spec.name in hidden and spec.shape[:-1] == rows:
            return Head(stage=first, input=spec.name)
    return None


def sized_name(function: str, sizes: Mapping[str, int]) -> str:
    """What a smaller size of a function is called: `forward@b=1,t=128`."""
    return f"{function}@{','.join(f'{name}={size}' for name, size in sizes.items())}"


def sizes_of(functions: Mapping[str, F], name: str) -> dict[str, F]:
    """A function, and then its smaller sizes."""
    return {key: each for key, each in functions.items() if name in (key, each.size_of)}


def is_traced(function: Any) -> bool:
    """Whether it is one of those that we traced for a language model to generate with."""
    return function.role != "plain" and not function.text


def parts(functions: Mapping[str, F]) -> list[dict[str, F]]:
    """Each function alone, but together those of one batch size that we traced for generating."""
    found: dict[object, dict[str, F]] = {}
    for name, function in functions.items():
        key = function.sizes["batch"] if is_traced(function) else name
        found.setdefault(key, {})[name] = function
    return list(found.values())


def as_checked(functions: Mapping[str, StagedFunction]) -> list[dict[str, StagedFunction]]:
    """The `parts`, in which an export's state is an input and an output like any other."""

    def plain(function: StagedFunction) -> StagedFunction:
        if is_traced(function):
            return function
        return function.replace(role="plain", state=(), text=None)

    return [{name: plain(each) for name, each in part.items()} for part in parts(functions)]


def all_stages(functions: Mapping[str, StagedFunction]) -> list[Stage]:
    return [stage for function in functions.values() for stage in function.stages]


def operands(inputs: Iterable[TensorSpec], weights: Iterable[str]) -> tuple[Operand, ...]:
    """The arguments of a module that takes these inputs, and then these whole weights."""
    taken = (Operand(kind="input", name=spec.name) for spec in inputs)
    return (*taken, *(Operand(kind="weight", name=name) for name in weights))


def choose_function(names: Collection[str], wanted: str | None) -> str:
    """The one that the user named, or else the main one, which comes first."""
    if wanted and wanted not in names:
        raise InputError(
            f"there is no function {wanted}",
            f"{did_you_mean(wanted, names)} The functions are: {', '.join(names)}.".strip(),
        )
    return wanted or next(iter(names))
