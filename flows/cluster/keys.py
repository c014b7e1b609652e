"""TLS keys for a cluster that we start. Whoever reaches its scheduler or a worker can run code."""

from __future__ import annotations

import datetime
from typing import Any

import distributed
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_VALID = datetime.timedelta(days=365)
_CLOCK_SKEW = datetime.timedelta(days=1)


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
    return distributed.Security(require_encryption=True, tls_ca_file=public, **roles)
