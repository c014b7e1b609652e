"""A Flax model whose parameters are in an Orbax checkpoint, which the script writes.

python examples/flax_model.py out/classifier-weights
hloflow convert examples.flax_model:build out/classifier --checkpoint out/classifier-weights
"""

import sys
from pathlib import Path

import numpy as np
from flax import nnx


class Classifier(nnx.Module):
    def __init__(self, rngs, width=16, classes=4):
        self.layers = nnx.List(nnx.Linear(width, width, rngs=rngs) for _ in range(3))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, features):
        for layer in self.layers:
            features = features + self.dropout(nnx.gelu(layer(features)))
        return {"logits": self.head(features)}


def build():
    # Shapes alone: the weights go from the checkpoint to the bundle without being loaded.
    model = nnx.eval_shape(lambda: Classifier(nnx.Rngs(0)))
    return model, (np.linspace(-1, 1, 32, dtype="float32").reshape(2, 16),)


def save(path):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(path).resolve(), nnx.state(Classifier(nnx.Rngs(0)), nnx.Param))


if __name__ == "__main__":
    save(sys.argv[1])
