"""`hloflow list` over many bundles in a bucket, beside fetching their manifests 32 at a time.

    python -m benchmarks.listing [--bundles 1000] [--rounds 3]

Each side is a process of its own, timed from start to exit. The peer is told the manifests' keys,
and parses none. The bundles are a tiny language model's, and only their small files are uploaded.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import hloflow, measure
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.s3 import S3Server

RELEASED = Path(__file__).parents[1] / "tests/bundles/v1-safetensors"
PEER = """
import sys, boto3, botocore.config
from concurrent.futures import ThreadPoolExecutor
client = boto3.client("s3", config=botocore.config.Config(max_pool_connections=32))
keys = [f"run/checkpoint-{step}/manifest.json" for step in range(int(sys.argv[2]))]
with ThreadPoolExecutor(32) as pool:
    list(pool.map(lambda key: client.get_object(Bucket=sys.argv[1], Key=key)["Body"].read(), keys))
"""


def compare(server, title, bundle, count, rounds):
    server.new_bucket()
    small = {name: (bundle / name).read_bytes() for name in ("manifest.json", "reports/run.json")}

    def upload(step):
        for name, data in small.items():
            key = f"run/checkpoint-{step}/{name}"
            server.client.put_object(Bucket=server.bucket, Key=key, Body=data)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(upload, range(count)))
    pairs = []
    for _ in range(rounds):
        ours = hloflow("list", f"{server.url}/run")
        assert [each["verdict"] for each in json.loads(ours.stdout)["bundles"]] == [
            "passed"
        ] * count
        pairs.append(
            (ours.seconds, measure(sys.executable, "-c", PEER, server.bucket, count).seconds)
        )
    ours, peer = map(statistics.median, zip(*pairs, strict=True))
    size = len(small["manifest.json"]) // 1024
    print(f"{title}, manifests of {size} KiB: {ours:.1f} s, peer {peer:.1f} s: {ours / peer:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundles", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, S3Server() as server:
        os.environ.update(server.environment, JAX_PLATFORMS="cpu", HLOFLOW_CACHE_DIR=f"{folder}/c")
        for layers in (2, 32):
            source = tiny_checkpoint(Path(folder, f"m{layers}"), layers=layers)
            convert_directly(source, bundle := Path(folder, f"b{layers}"), seq_len=16)
            compare(server, f"{layers} layers", bundle, given.bundles, given.rounds)
        compare(server, "made by 82e1468", RELEASED, given.bundles, given.rounds)


if __name__ == "__main__":
    main()
