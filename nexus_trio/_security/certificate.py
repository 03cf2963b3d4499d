"""TLS settings whose trust comes from the cluster key.

Every holder of the key derives the same Ed25519 key pair from it, and so the same self-signed
certificate. Each end presents that certificate and trusts no other. There is no authority to run,
nothing to renew, and no clock to get right.
"""

import datetime
import hmac
import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def make_context(key: bytes, *, dialed: bool) -> ssl.SSLContext:
    private = Ed25519PrivateKey.from_private_bytes(hmac.digest(key, b"certificate", "sha256"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "nexus-trio")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31, 23, 59, 59),  # RFC 5280's "no end".
    )
    certificate = builder.sign(private, None).public_bytes(Encoding.PEM)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if dialed else ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    if not dialed:
        context.num_tickets = 0
    secret = private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    with _as_file(certificate) as certificate_path, _as_file(secret) as secret_path:
        context.load_cert_chain(certificate_path, secret_path)
    return context


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` loads a private key only from a path. Where possible, that path is on no disk: it
    leads to a pipe, which can be read once."""
    if os.path.isdir("/proc/self/fd"):
        reading, writing = os.pipe()
        with open(reading, "rb"):
            with open(writing, "wb") as pipe:
                pipe.write(content)  # A pipe holds at least 4 KiB, so this does not wait.
            yield f"/proc/self/fd/{reading}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # Its mode is 0600.
            file.write(content)
            yield file.name
