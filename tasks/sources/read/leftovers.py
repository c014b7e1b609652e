"""The rule for tensors that a source holds and its bundle doesn't use.

If the source's architecture is misread, the bundle and its reference are wrong alike, so validation
can't see it. An unused tensor is the symptom. Each one must therefore be known not to change the
answer, or be named with `--leave-out`. Otherwise the source is refused.
"""

from __future__ import annotations

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hloflow.spec.errors import InputError, some
from hloflow.spec.options import is_named

DRAFT = "a draft head, which only speeds up decoding"
TOWER = "a vision or audio tower, which a bundle for text doesn't run"
UNREACHED = "that the bundle's inputs never reach"
OF_THE_MODEL = (DRAFT, TOWER, UNREACHED)
"""How the reasons end for the tensors that the whole model needs, and so an export of it."""

_HARMLESS = {
    "rotary tables": r"(^|[./])((original_)?inv_freq|(cos|sin)_cached|freqs_cis|rope\.freqs)$",
    "optimiser state": r"(^|[./])(opt_state|optimi[sz]er(_states?)?)[./]",
    "training counters": (
        r"(^|[./])num_batches_tracked$|^((train_)?state[./])?((global_)?step|epoch)([./]value)?$"
    ),
}


def account_for(
    unused: Iterable[str],
    patterns: Sequence[str],
    url: str,
    *,
    user: str = "the model",
    advice: str = "",
    known: Mapping[str, str] | None = None,
) -> list[str]:
    """Notes on the tensors of `url` that `user` has no use for, or a refusal if any may matter.

    `known` gives, by name, what the caller can show a tensor to be, such as "a draft head".
    """
    reasons: dict[str | None, list[str]] = defaultdict(list)
    for name in sorted(unused):
        usual = (kind for kind, form in _HARMLESS.items() if re.search(form, name))
        asked = "asked with --leave-out" if is_named(name, patterns) else None
        reasons[(known or {}).get(name) or next(usual, asked)].append(name)
    if unexplained := reasons.get(None):
        raise InputError(
            f"{url} holds tensors that {user} doesn't use: {some(unexplained)}",
            advice,
            f"If the answer doesn't depend on them, pass {flags_for(unexplained)}.",
            unused=unexplained,
        )
    return [f"Left out, as {reason}: {some(names)}." for reason, names in reasons.items()]


def flags_for(names: Sequence[str]) -> str:
    """Flags that name them all: one for each tensor, or else for each module that holds some."""
    patterns = [glob.escape(name) for name in names]
    depth = max(len(re.split(r"[./]", name)) for name in names)
    while len(patterns) > 3 and (depth := depth - 1):
        head = re.compile(rf"(?:[^./]*[./]){{{depth}}}")
        heads = ((head.match(name), name) for name in names)
        cut = (f"{glob.escape(found[0])}*" if found else glob.escape(n) for found, n in heads)
        patterns = list(dict.fromkeys(cut))
    more = " and so on" if len(patterns) > 5 else ""
    return " ".join(f"--leave-out {shlex.quote(each)}" for each in patterns[:5]) + more
