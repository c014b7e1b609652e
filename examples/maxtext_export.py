"""Export a MaxText model's forward pass, with its weights as arguments. No weight is made.

    python examples/maxtext_export.py llama.jaxexport model_name=llama3-8b weight_dtype=bfloat16

Run it where MaxText is installed. What follows the file's name are MaxText's own settings.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import maxtext
from flax import linen, nnx
from maxtext.configs import pyconfig
from maxtext.utils.model_creation_utils import from_config

dest, *settings = sys.argv[1:]
base = Path(maxtext.__file__).parent / "configs/base.yml"
quiet = ["enable_checkpointing=false", "skip_jax_distributed_system=true", "log_config=false"]
config = pyconfig.initialize(["", str(base), "per_device_batch_size=1", *quiet, *settings])

model = nnx.eval_shape(lambda: from_config(config, rngs=nnx.Rngs(0)))
graph, params, rest = nnx.split(model, nnx.Param, ...)
shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), nnx.to_pure_dict(params))
rest = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), rest)  # Dropout's random state.


def forward(params, tokens, positions, segment_ids):
    merged = nnx.merge(graph, params, rest, copy=True)
    return {"logits": merged(tokens, positions, segment_ids, enable_dropout=False)}


ids = jax.ShapeDtypeStruct((1, config.max_target_length), jnp.int32)
with jax.set_mesh(model.mesh), linen.logical_axis_rules(config.logical_axis_rules):
    exported = jax.export.export(jax.jit(forward))(shapes, ids, ids, ids)
Path(dest).write_bytes(exported.serialize())
