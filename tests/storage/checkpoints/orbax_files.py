"""Orbax checkpoints, written by Orbax."""

import json

import numpy as np
import tensorstore

HALF_ZEROS = np.concatenate([np.zeros((4, 3)), np.arange(1, 13).reshape(4, 3)]).astype("float32")


def saved(folder, *, database, **tree):
    """Its first chunk is all zeros, and isn't stored. Orbax shards its zarr3 arrays."""
    base = {"driver": "file", "path": f"{folder}/"}
    kvstore = tensorstore.KvStore.open({"driver": "ocdbt", "base": base} if database else base)
    layout = tensorstore.ChunkLayout(write_chunk_shape=(4, 3), read_chunk_shape=(2, 3))
    array = tensorstore.open(
        {"driver": "zarr3"},
        kvstore=kvstore.result() / "a b.w/",
        create=True,
        dtype="float32",
        shape=HALF_ZEROS.shape,
        chunk_layout=layout,
    )
    array.result().write(HALF_ZEROS).result()
    (folder / "_METADATA").write_text(json.dumps({"use_zarr3": True, **tree}))
    return folder
