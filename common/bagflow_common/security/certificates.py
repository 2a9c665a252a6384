"""Certificates that every holder of the mesh key can make alone."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


def issue(key: bytes, member_name: str) -> tuple[bytes, bytes, bytes]:
    """In PEM: the certificate of the mesh's authority, a fresh private key, and that key's certificate."""
    # Eight bytes more than the order has make the bias of the reduction negligible (FIPS 186-5, A.2.1).
    seed = HKDF(hashes.SHA256(), length=40, salt=None, info=b"bagflow mesh authority 1").derive(key)
    authority = ec.derive_private_key(int.from_bytes(seed) % (_P256_ORDER - 1) + 1, ec.SECP256R1())
    member = ec.generate_private_key(ec.SECP256R1())
    return (
        _certify(authority, authority, member_name),
        member.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        _certify(member, authority, member_name),
    )


def _certify(subject: ec.EllipticCurvePrivateKey, authority: ec.EllipticCurvePrivateKey, member_name: str) -> bytes:
    is_authority = subject is authority
    issuer = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "bagflow mesh")])
    member = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, member_name)])
    builder = x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=issuer if is_authority else member,
        public_key=subject.public_key(),
        serial_number=x509.random_serial_number(),
        # Fixed dates, so that a wrong clock cannot keep a machine out.
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 1, 1),
    ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
    if not is_authority:
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(member_name)]), critical=False)
    return builder.sign(authority, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
