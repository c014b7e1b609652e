"""Some of a bundle's stages, run by the runtime's own code from where others left off."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hloflow.runtime import xla
from hloflow.runtime.evaluate import Run
from hloflow.runtime.runner import LoadedBundle, Observer
from hloflow.spec.dtypes import Arrays, under


@dataclass
class Stretch:
    stages: Mapping[str, range] = field(default_factory=dict)
    """By function. One that isn't listed is run whole."""
    before: Arrays = field(default_factory=dict)
    after: Arrays = field(default_factory=dict)
    """What the earlier stages left for these and later ones, and what these leave in turn."""

    def run(
        self,
        loaded: LoadedBundle,
        function: str,
        steps: Sequence[Arrays],
        cache: dict[str, xla.Buffer],
        observer: Observer | None = None,
    ) -> list[Run]:
        stages, runs = self.stages.get(function), list(map(Run, steps))
        every = loaded.manifest.functions[function].stages
        rest = every[stages.stop :] if stages is not None else ()
        needed = {name for stage in rest for name in stage.takes}
        for number, run in enumerate(runs):
            run.values.update(under(f"{function}/{number}", self.before).items())
        loaded.advance(function, runs, cache, observer, stages)
        for number, run in enumerate(runs):
            for name in needed.intersection(map(str, run.values)):
                self.after[f"{function}/{number}/{name}"] = xla.to_host(run.values[name])
        return runs
