"""Whether the source agrees that the layers which we left out are like those which we checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from hloflow.spec.manifest import Manifest
from hloflow.tasks.base.model import SourceLayer


class Likeness:
    """`alike` gives, for each layer that was left out, the layer that was checked in its place."""

    def __init__(
        self, manifest: Manifest, alike: Mapping[str, str], layers: Mapping[str, SourceLayer]
    ) -> None:
        self._manifest, self._owners = manifest, manifest.part_owners
        self._stages = {stage.name: stage for stage in manifest.main.stages}
        self.unconfirmed: set[str] = set()
        """The layers that must be checked in depth after all."""
        self.misbound: list[tuple[str, str, str]] = []
        """Each layer, a weight that it takes, and the one that the source has in that role."""
        for layer, like in alike.items():
            if layer in layers and like in layers and layers[layer].kind == layers[like].kind:
                self._compare(layer, like, layers[layer].weights, layers[like].weights)
            else:
                self.unconfirmed.add(layer)
        alone = {
            n
            for n in self.unconfirmed
            if n not in layers or alike[n] not in layers or layers[n].kind == layers[alike[n]].kind
        }
        self.kinds = {name: each.kind for name, each in layers.items()} | {n: n for n in alone}
        """What keeps the unconfirmed layers apart from those that they aren't like."""

    def _compare(
        self, layer: str, like: str, own: Mapping[str, str], model: Mapping[str, str]
    ) -> None:
        roles, weights = {key: role for role, key in model.items()}, self._manifest.weights
        for taken, in_model in self._pairs(layer, like):
            owner = self._owners.get(in_model, in_model)
            # One that has no role in a layer is shared, or is a buffer, which the kind covers.
            key = own.get(roles[owner], "") if owner in roles else owner
            wanted = key + in_model.removeprefix(owner)
            if wanted in weights and weights[wanted].checksum == weights[taken].checksum:
                continue
            if owner in roles and wanted in weights:
                self.misbound.append((layer, taken, wanted))
            else:
                self.unconfirmed.add(layer)

    def _pairs(self, layer: str, like: str) -> Iterator[tuple[str, str]]:
        return zip(self._stages[layer].weight_names, self._stages[like].weight_names, strict=True)
