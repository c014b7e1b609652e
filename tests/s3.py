"""moto's S3 server in a process of its own, behind a relay that can take it off the network."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
import uuid

import boto3


class S3Server:
    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self._port)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.up, self.received, self.sent = True, 0, 0
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "not-a-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        for _ in range(1200):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                break
            time.sleep(0.1)
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{self._port}",
            aws_access_key_id="tests",
            aws_secret_access_key="not-a-secret",
            region_name="us-east-1",
        )
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.close()
        self._process.kill()
        self._process.wait()

    def new_bucket(self):
        self.up, self.bucket = True, f"b{uuid.uuid4().hex}"
        self.url = f"s3://{self.bucket}"
        self.client.create_bucket(Bucket=self.bucket)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.client.upload_file(
                    str(path), self.bucket, f"{prefix}/{path.relative_to(folder)}"
                )
        return f"{self.url}/{prefix}"

    def contents(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"{prefix}/")
        return {
            entry["Key"].removeprefix(f"{prefix}/"): self.client.get_object(
                Bucket=self.bucket, Key=entry["Key"]
            )["Body"].read()
            for entry in listed.get("Contents", [])
        }

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                for route in ((client, server, "received"), (server, client, "sent")):
                    threading.Thread(target=self._relay, args=route, daemon=True).start()

    def _relay(self, source, dest, counter):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 18)) and self.up:
                setattr(self, counter, getattr(self, counter) + len(data))
                dest.sendall(data)
        for end in (source, dest):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
