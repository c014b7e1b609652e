"""Which weight of a checkpoint each argument of a module takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hloflow.ir.names import path_of
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.signature import TensorSpec
from hloflow.storage.checkpoints import open_checkpoint
from hloflow.storage.encodings import ExactTensor
from hloflow.storage.tensors import LazyTensor
from hloflow.tasks.read.model import Request
from hloflow.tasks.read.stablehlo.mapping_file import read_mapping, write_mapping

Path = tuple[str, ...]

# Under these names weights and inputs stand side by side, so an unbound one isn't a missing weight.
_MIXED_ROOTS = ("args", "kwargs", "args_flat", "flat_args", "inputs")
_MOST_DROPPED = 3


@dataclass(frozen=True)
class Binding:
    keys: dict[str, str]
    """The weight that each bound argument takes."""
    weights: dict[str, LazyTensor]
    notes: tuple[str, ...]


def bind(
    arguments: Sequence[TensorSpec], unnamed: Collection[str], url: str, request: Request
) -> Binding:
    """Bind by `--mapping`, then by name, then by shape where that leaves no choice."""
    tensors = open_checkpoint(url)
    specs = {spec.name: spec for spec in arguments if spec.dtype in dtypes.BY_NAME}
    mapping = request.options.mapping
    decided = read_mapping(mapping, specs, tensors) if mapping else {}
    chosen = {name: key for name, key in decided.items() if key is not None}
    free = [name for name in specs if name not in decided]
    used = set(chosen.values())
    named, doubts, families = _by_name(free, [key for key in tensors if key not in used])
    keys = chosen | named
    shaped: dict[str, str] = {}
    if not doubts:
        _refuse_missing([n for n in free if n not in keys], families, tensors, keys, url)
        # Once some names match, a named argument that matches nothing is an input.
        rest = [specs[n] for n in free if n not in keys and (n in unnamed or not keys)]
        used = set(keys.values())
        shaped, doubts = _by_shape(rest, {k: t for k, t in tensors.items() if k not in used})
        keys |= shaped
    if doubts or not keys:
        path = write_mapping(request.source, specs, keys, doubts)
        first = next(iter(doubts), None)
        raise InputError(
            f"can't tell which weights of {url} the arguments {some(doubts)} take: "
            f"{first} could be {some(doubts[first])}, or an input"
            if first
            else f"no weight of {url} ({some(tensors)}) has the name or the shape of an argument "
            f"({some(specs) or 'there are none'})",
            f"Fill in {path}, then run this again with --mapping {path}",
            mapping=path,
        )
    weights = {}
    for name in (name for name in specs if name in keys):
        weights[keys[name]] = _fitted(specs[name], keys[name], tensors[keys[name]], url, request)
    notes = []
    if shaped:
        pairs = some(f"{name} takes {key}" for name, key in shaped.items())
        notes.append(f"Some weights were bound by their shapes alone: {pairs}.")
    if unused := [key for key in tensors if key not in weights]:
        notes.append(f"No argument takes these weights of the checkpoint: {some(unused)}.")
    if retyped := [key for key, tensor in weights.items() if tensor is not tensors[key]]:
        notes.append(f"These weights are stored in their arguments' types: {some(retyped)}.")
    return Binding(keys, weights, tuple(notes))


def _plain(name: str) -> Path:
    """Flax NNX ends a variable's path with `.value`, in some places and not in others."""
    path = path_of(name)
    return path[:-1] if len(path) > 1 and path[-1] in ("value", "raw_value") else path


def _by_name(
    names: Sequence[str], keys: Sequence[str]
) -> tuple[dict[str, str], dict[str, list[str]], set[Path]]:
    """The matches, the arguments with several, and the leading parts that the matches share.

    Arguments are matched as families. A rule drops the same leading parts from each name, and adds
    the same ones to get a key; the rule that matches most goes first. So `inputs[0]` doesn't take
    the key `0` from `states[0]`.
    """
    known = set(keys)
    found = {name: name for name in names if name in known}
    endings: dict[Path, list[tuple[Path, str]]] = defaultdict(list)
    for key in (key for key in keys if key not in found):
        path = _plain(key)
        for start in range(min(len(path), _MOST_DROPPED + 1)):
            endings[path[start:]].append((path[:start], key))
    rules: dict[tuple[Path, Path], list[tuple[str, str]]] = defaultdict(list)
    for name in (name for name in names if name not in found):
        path = _plain(name)
        for start in range(min(len(path), _MOST_DROPPED + 1)):
            for added, key in endings.get(path[start:], ()):
                if _is_rule(path, start, added):
                    rules[path[:start], added].append((name, key))
    ranks: dict[tuple[int, int, int], list[tuple[Path, Path]]] = defaultdict(list)
    for (dropped, added), pairs in rules.items():
        ranks[(bool(dropped or added), -len(pairs), len(dropped) + len(added))].append(
            (dropped, added)
        )
    families = {_plain(name)[:1] for name in found}
    used = set(found.values())
    for rank in sorted(ranks):
        offers = [
            (name, key, dropped)
            for dropped, added in ranks[rank]
            for name, key in rules[dropped, added]
            if name not in found and key not in used and not _has_family(name, families)
        ]
        choices, takers = defaultdict(list), defaultdict(list)
        for name, key, _ in offers:
            choices[name].append(key)
            takers[key].append(name)
        doubts = {n: ks for n, ks in choices.items() if len(ks) > 1 or len(takers[ks[0]]) > 1}
        for name, key, dropped in offers:
            if name not in doubts:
                found[name] = key
                used.add(key)
                families.add(dropped or _plain(name)[:1])
        if doubts:
            return found, doubts, families
    return found, {}, families


def _is_rule(path: Path, start: int, added: Path) -> bool:
    """Whether dropping `start` parts of a name and adding others could be a change of root."""
    if start and added and path[start - 1] == added[-1]:
        return False  # A shorter rule says the same.
    # A bare `x` isn't `layer.x`, and an index says which layer, so neither is a root.
    root = path[1:start] if path[0] not in _MIXED_ROOTS else ()
    return not (added and len(path) == 1) and not any(part.isdecimal() for part in (*root, *added))


def _has_family(name: str, families: set[Path]) -> bool:
    """Whether a rule has placed this argument's relatives, which are then all weights."""
    path = _plain(name)
    first = 2 if path and path[0] in _MIXED_ROOTS else 1
    return any(path[:length] in families for length in range(first, len(path)))


def _refuse_missing(
    unbound: Sequence[str],
    families: set[Path],
    tensors: Mapping[str, LazyTensor],
    keys: Mapping[str, str],
    url: str,
) -> None:
    if missing := [name for name in unbound if _has_family(name, families)]:
        spare = tensors.keys() - set(keys.values())
        raise InputError(
            f"{url} has no weight for {some(missing)}, though it has the others like it",
            did_you_mean(".".join(_plain(missing[0])[1:]), spare),
            "Pass the whole checkpoint, or a --mapping file that gives each of these a weight, "
            "or null to keep it an input.",
        )


def _by_shape(
    specs: Sequence[TensorSpec], tensors: Mapping[str, LazyTensor]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The matches that shapes leave no doubt about, and the choices of the other arguments."""

    def kind(dtype: str, shape: Sequence[int | None]) -> object:
        return dtypes.named(dtype).inexact, tuple(shape)

    keys, names = defaultdict(list), defaultdict(list)
    for key, tensor in tensors.items():
        keys[kind(tensor.dtype, tensor.shape)].append(key)
    for spec in specs:
        names[kind(spec.dtype, spec.shape)].append(spec.name)
    found, doubts = {}, {}
    for group, takers in names.items():
        if len(takers) == len(keys[group]) == 1:
            found[takers[0]] = keys[group][0]
        elif keys[group]:
            doubts.update(dict.fromkeys(takers, keys[group]))
    return found, doubts


def _fitted(
    spec: TensorSpec, key: str, tensor: LazyTensor, url: str, request: Request
) -> LazyTensor:
    """The weight as its argument takes it."""
    held, wanted = dtypes.named(tensor.dtype), dtypes.named(spec.dtype)
    related = held.kind == wanted.kind or {held.kind, wanted.kind} == {"int", "uint"}
    if tensor.shape != spec.shape or not related:
        raise InputError(
            f"{key} in {url} is {dtypes.describe(tensor.dtype, tensor.shape)}, but the argument "
            f"{spec.name} is {dtypes.describe(spec.dtype, spec.shape)}",
            "Pass the checkpoint that this module was exported for.",
        )
    rounds = request.options.dtype and {held.name, wanted.name} <= set(dtypes.CASTABLE)
    if held == wanted or rounds:
        return tensor
    exact = ExactTensor(spec.dtype, tensor.shape, tensor, key)
    if not request.weightless:
        next(exact.chunks(), None)  # Most misfits show at once, before any work is done.
    return exact
