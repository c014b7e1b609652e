"""Which weight of a checkpoint each argument of a module takes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.signature import TensorSpec, path_of
from hloflow.storage.checkpoints.table import open_checkpoints
from hloflow.storage.checkpoints.wrappers import WRAPPERS, wrapper_notes
from hloflow.storage.tensors.encodings import ExactTensor
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.model import ReadRequest
from hloflow.tasks.sources.read.leftovers import account_for
from hloflow.tasks.sources.read.stablehlo.mapping_file import (
    ask_for_mapping,
    ask_to_confirm,
    read_mapping,
)
from hloflow.tasks.sources.read.stablehlo.proposals import Scopes, propose

KeyPath = tuple[str, ...]

# Under these names weights and inputs stand side by side, so an unbound one isn't a missing weight.
_MIXED_ROOTS = ("args", "kwargs", "args_flat", "flat_args", "inputs")
_MOST_DROPPED = 3
_KERAS_VARIABLE = re.compile(r"(^|/)vars/\d+$")
"""Its number counts within one layer, and so isn't that of an item in a list of all weights."""
_RANDOM_STATE = re.compile(r"(^|[./_])rngs?([./]|$)")


@dataclass(frozen=True)
class BoundWeights:
    keys: dict[str, str]
    """The weight that each bound argument takes."""
    weights: dict[str, LazyTensor]
    notes: tuple[str, ...]
    unused: Mapping[str, str | None] = field(default_factory=dict)
    """As in `Model`."""


def bind(
    arguments: Sequence[TensorSpec], url: str, request: ReadRequest, scopes: Scopes | None = None
) -> BoundWeights:
    """Bind by `--mapping`, then by name. Never by shape, since an input may have a weight's."""
    tensors = open_checkpoints(url, request.options.second_checkpoint)
    specs = {spec.name: spec for spec in arguments if spec.dtype in dtypes.BY_NAME}
    mapping = request.options.mapping
    decided = read_mapping(mapping, specs, tensors, request.among) if mapping else {}
    chosen = {name: key for name, key in decided.items() if key is not None}
    free = [name for name in specs if name not in decided]
    used = set(chosen.values())
    named, doubts, families = _by_name(free, [key for key in tensors if key not in used])
    keys = chosen | named
    if doubts:
        raise ask_for_mapping(request.source, url, specs, keys, doubts)
    unbound = [name for name in free if name not in keys]
    used = set(keys.values())
    spare = {key: tensor for key, tensor in tensors.items() if key not in used}
    if missing := [name for name in unbound if _has_family(name, families)]:
        raise InputError(
            f"{url} has no weight for {some(missing)}, though it has the others like it",
            did_you_mean(".".join(_plain(missing[0])[1:]), spare),
            "Pass the whole checkpoint, or a second --checkpoint that has these, or a --mapping "
            "file that gives each of them a weight, or null to keep it an input.",
        )
    known = {key: "random-number state" for key in spare if _RANDOM_STATE.search(key)}
    # Among several functions, one may take some of the weights, or none.
    shared = request.among and (
        keys or mapping or not _by_shape([specs[n] for n in unbound], spare)
    )
    try:
        notes = account_for(
            () if shared else spare,
            request.options.leave_out,
            url,
            user="the module",
            advice="Pass the checkpoint of this very model, or a --mapping that gives each an "
            "argument.",
            known=known,
        )
    except InputError as refusal:
        unexplained = {key: spare[key] for key in spare if key in refusal.details["unused"]}
        left = [specs[name] for name in unbound]
        if proposal := propose(left, unexplained, scopes or {}):
            found = keys | proposal.keys
            raise ask_to_confirm(request.source, url, specs, found, proposal.evidence) from None
        if keys and (doubts := _by_shape(left, unexplained)):
            error = ask_for_mapping(request.source, url, specs, keys, doubts)
            leave_out = str(refusal).rpartition("\n")[2].strip()
            raise InputError(str(error), leave_out, **error.details) from None
        if keys:
            raise
    if not keys and not shared:
        doubts = _by_shape([specs[name] for name in unbound], spare)
        raise ask_for_mapping(request.source, url, specs, keys, doubts, some(tensors))
    weights = {}
    for name in (name for name in specs if name in keys):
        weights[keys[name]] = _fitted(specs[name], keys[name], tensors[keys[name]], url, request)
    notes += wrapper_notes([key for name, key in keys.items() if key != name])
    if retyped := [key for key, tensor in weights.items() if tensor is not tensors[key]]:
        notes.append(f"These weights are stored in their arguments' types: {some(retyped)}.")
    unused = {key: known.get(key) for key in spare if request.among}
    return BoundWeights(keys, weights, tuple(notes), unused)


def _plain(name: str) -> KeyPath:
    """Flax NNX ends a variable's path with `.value`, in some places and not in others."""
    path = tuple(part for part in path_of(name) if part not in WRAPPERS)
    return path[:-1] if len(path) > 1 and path[-1] in ("value", "raw_value") else path


def _by_name(
    names: Sequence[str], keys: Sequence[str]
) -> tuple[dict[str, str], dict[str, list[str]], set[KeyPath]]:
    """The matches, the arguments with several, and the leading parts that the matches share.

    Arguments are matched as families. A rule drops the same leading parts from each name, and adds
    the same ones to get a key; the rule that matches most goes first. So `inputs[0]` doesn't take
    the key `0` from `states[0]`.
    """
    known = set(keys)
    found = {name: name for name in names if name in known}
    endings: dict[KeyPath, list[tuple[KeyPath, str]]] = defaultdict(list)
    for key in (key for key in keys if key not in found and not _KERAS_VARIABLE.search(key)):
        path = _plain(key)
        for start in range(min(len(path), _MOST_DROPPED + 1)):
            endings[path[start:]].append((path[:start], key))
    rules: dict[tuple[KeyPath, KeyPath], list[tuple[str, str]]] = defaultdict(list)
    for name in (name for name in names if name not in found):
        path = _plain(name)
        for start in range(min(len(path), _MOST_DROPPED + 1)):
            for added, key in endings.get(path[start:], ()):
                if _is_rule(path, start, added):
                    rules[path[:start], added].append((name, key))
    ranks: dict[tuple[int, int, int], list[tuple[str, str, KeyPath]]] = defaultdict(list)
    for (dropped, added), pairs in rules.items():
        rank = int(bool(dropped or added)), -len(pairs), len(dropped) + len(added)
        ranks[rank] += ((name, key, dropped) for name, key in pairs)
    families = {_plain(name)[:1] for name in found}
    used = set(found.values())
    for rank in sorted(ranks):
        offers = [
            (name, key, dropped)
            for name, key, dropped in ranks[rank]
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


def _is_rule(path: KeyPath, start: int, added: KeyPath) -> bool:
    """Whether dropping `start` parts of a name and adding others could be a change of root."""
    if start and added and path[start - 1] == added[-1]:
        return False  # A shorter rule says the same.
    # A bare `x` isn't `layer.x`, and an index says which layer, so neither is a root.
    root = path[1:start] if path[0] not in _MIXED_ROOTS else ()
    return not (added and len(path) == 1) and not any(part.isdecimal() for part in (*root, *added))


def _has_family(name: str, families: set[KeyPath]) -> bool:
    """Whether a rule has bound arguments with the same root, which are then all weights."""
    path = _plain(name)
    first = 2 if path and path[0] in _MIXED_ROOTS else 1
    return any(path[:length] in families for length in range(first, len(path)))


def _by_shape(
    specs: Sequence[TensorSpec], tensors: Mapping[str, LazyTensor]
) -> dict[str, list[str]]:
    """The weights that each argument could take."""

    def kind(dtype: str, shape: Sequence[int | None]) -> object:
        return dtypes.named(dtype).inexact, tuple(shape)

    keys = defaultdict(list)
    for key, tensor in tensors.items():
        keys[kind(tensor.dtype, tensor.shape)].append(key)
    return {s.name: found for s in specs if (found := keys[kind(s.dtype, s.shape)])}


def _fitted(
    spec: TensorSpec, key: str, tensor: LazyTensor, url: str, request: ReadRequest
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
        next(exact.chunks(), None)  # Most mismatches show here, before any work is done.
    return exact
