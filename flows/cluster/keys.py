"""TLS keys for a cluster that we start. Whoever reaches its scheduler or a worker can run code."""

from __future__ import annotations

import datetime
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import distributed
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_VALID = datetime.timedelta(days=365)
_CLOCK_SKEW = datetime.timedelta(days=1)


def _clearing_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*given: Any) -> Any:
        try:
            return method(*given)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):
                # Python has no call that empties OpenSSL's queue of errors, but a handshake does.
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                with suppress(ssl.SSLError):
                    context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), True).do_handshake()
            raise

    return call


class _Socket(ssl.SSLSocket):
    """Python 3.13 leaves a lost connection's error in OpenSSL's queue for the thread.

    The thread's other connections would then fail with it, and Dask has them all on one thread.
    """

    do_handshake = _clearing_errors(ssl.SSLSocket.do_handshake)
    read = _clearing_errors(ssl.SSLSocket.read)
    send = _clearing_errors(ssl.SSLSocket.send)


class _Keys(distributed.Security):  # type: ignore[misc]
    def _get_tls_context(self, *given: Any) -> Any:
        context = super()._get_tls_context(*given)
        context.sslsocket_class = _Socket
        return context


def temporary_keys() -> Any:
    """A Dask `Security` that admits only those who hold it.

    Dask's `Security.temporary` makes an RSA key, which is slower to make and at each connection.
    """
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hloflow")])
    serial, period = x509.random_serial_number(), (now - _CLOCK_SKEW, now + _VALID)
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, *period)
    pem = serialization.Encoding.PEM
    public = builder.sign(key, hashes.SHA256()).public_bytes(pem).decode()
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
    roles = {
        f"tls_{role}_{part}": text
        for role in ("client", "scheduler", "worker")
        for part, text in (("cert", public), ("key", private))
    }
    return _Keys(require_encryption=True, tls_ca_file=public, **roles)
