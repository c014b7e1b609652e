"""Job files, and sources for them."""

import json

import numpy as np
from safetensors.numpy import save_file

from hloflow.tasks.operations.batch.jobs import expand, folder_of, read_job_file

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]

INDEX = "model.safetensors.index.json"


def entries(folder, source, dest):
    path = folder / "jobs.toml"
    path.write_text(f"[[job]]\nsource = '{source}'\ndest = '{dest}'")
    return expand(read_job_file(str(path)), folder_of(str(path)))


def checkpoint(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    for name in SHARDS:
        save_file({name: np.ones(100, "float32")}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: name for name in SHARDS}}))
    return folder
