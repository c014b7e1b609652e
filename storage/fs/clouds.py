"""What differs between S3, Google Cloud Storage and Azure. Each SDK does its own retrying.

Each would ask its cloud's metadata address for credentials. Users opt in to that.
"""

from __future__ import annotations

import logging
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hloflow.spec.errors import InputError, TransientStorageError
from hloflow.storage.fs.backend import REQUESTS_AT_ONCE
from hloflow.storage.fs.objects import ObjectBackend, causes

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def _s3_attempts() -> int:
    """As many attempts as botocore's back-off fits, on average, into the configured time."""
    text = os.environ.get("HLOFLOW_STORAGE_PATIENCE") or "60"
    try:
        seconds, attempts = min(float(text), 86400), 1
    except ValueError:
        raise InputError(
            f"HLOFLOW_STORAGE_PATIENCE can't be {text}", "Set it to a number of seconds."
        ) from None
    while seconds > 0:
        seconds, attempts = seconds - min(2 ** (attempts - 1), 20) / 2, attempts + 1
    return attempts


def _is_conflict(error: BaseException) -> bool:
    """S3's answer to a conditional write that overlaps another request for the same object."""
    from botocore.exceptions import ClientError

    code = error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else None
    return code == "ConditionalRequestConflict"


class S3(ObjectBackend):
    extra = "s3"

    def filesystem(self) -> Any:
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        import s3fs

        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        made = s3fs.S3FileSystem(
            use_listings_cache=False,
            fixed_upload_size=True,  # Cloudflare R2 takes only parts of one size.
            config_kwargs={
                "retries": {"mode": "standard", "total_max_attempts": _s3_attempts()},
                "max_pool_connections": REQUESTS_AT_ONCE,
            },
            **({"endpoint_url": endpoint} if endpoint else {}),
        )
        made.retries = 2  # s3fs retries a body that breaks off, but also all that botocore did.
        return made

    def is_transient(self, error: BaseException) -> bool:
        from botocore import exceptions
        from s3fs.core import S3_RETRYABLE_ERRORS

        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            code = error.response.get("Error", {}).get("Code")
            passing = code in ("NoSuchUpload", "RequestTimeout") or _is_conflict(error)
            return status in _PASSING_STATUSES or passing
        return isinstance(error, (exceptions.ConnectionError, *S3_RETRYABLE_ERRORS))

    def put_new(self, filesystem: Any, url: str, data: bytes) -> None:
        """AWS says to retry a conflict, and botocore doesn't."""
        for attempt in range(_s3_attempts() - 1):
            try:
                return super().put_new(filesystem, url, data)
            except OSError as error:
                if not any(map(_is_conflict, causes(error))):
                    raise
            time.sleep(random.uniform(0, min(2**attempt, 20)))
        return super().put_new(filesystem, url, data)

    def tidy(self, url: str, ours: Callable[[str], bool]) -> None:
        """Drop the parts that killed writers left: they are invisible, and still billed."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        with self.using(url) as filesystem, suppress(PermissionError):
            call = filesystem.call_s3
            listing = call("list_multipart_uploads", Bucket=bucket, Prefix=prefix and f"{prefix}/")
            for upload in listing.get("Uploads", []):
                if ours(f"s3://{bucket}/{upload['Key']}"):
                    which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    call("abort_multipart_upload", Bucket=bucket, **which)


class Google(ObjectBackend):
    extra = "gcs"

    def filesystem(self) -> Any:
        os.environ.setdefault("NO_GCE_CHECK", "true")
        # gcsfs's default class is experimental, and asks a second API about each bucket.
        from gcsfs.core import GCSFileSystem

        if not (logger := logging.getLogger("gcsfs")).level:
            logger.setLevel(logging.CRITICAL)  # It logs a traceback for each error that it raises.
        token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else "google_default"
        return GCSFileSystem(use_listings_cache=False, token=token)

    def is_transient(self, error: BaseException) -> bool:
        from gcsfs.retry import is_retriable

        return bool(is_retriable(error))


class Azure(ObjectBackend):
    extra = "azure"

    def filesystem(self) -> Any:
        import adlfs

        chosen = os.environ.get("AZURE_TOKEN_CREDENTIALS")
        return adlfs.AzureBlobFileSystem(
            use_listings_cache=False,
            connection_string=os.environ.get("AZURE_STORAGE_CONNECTION_STRING"),
            **({} if chosen else {"exclude_managed_identity_credential": True}),
        )

    def is_transient(self, error: BaseException) -> bool:
        from azure.core import exceptions

        if isinstance(error, exceptions.HttpResponseError):
            cut = isinstance(error, exceptions.IncompleteReadError)
            return cut or error.status_code in _PASSING_STATUSES
        return isinstance(error, exceptions.ServiceRequestError | exceptions.ServiceResponseError)

    def copy(self, source: str, dest: str) -> None:
        """Azure copies in the background, and adlfs doesn't wait for it."""
        from fsspec.asyn import sync

        filesystem, pause = self.filesystem(), 0.05
        filesystem.cp_file(source, dest)
        blob = filesystem.service_client.get_blob_client(*filesystem.split_path(dest)[:2])
        while (copy := sync(filesystem.loop, blob.get_blob_properties).copy).status == "pending":
            time.sleep(pause)
            pause = min(2 * pause, 2)
        if copy.status != "success":
            raise TransientStorageError(
                f"Azure's copy of {source} to {dest} ended as {copy.status}",
                copy.status_description or "",
                "Run the same command again: finished work is kept.",
            )
