"""Pairwise masks, after Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning" (2017).

Each two sites agree on a secret by X25519, from which HKDF and ChaCha20 make a mask. One adds it and the other takes it
away, so the masks cancel in the sum of all sites, and in no smaller one. Nothing recovers the masks of a lost site.
"""

from collections.abc import Callable, Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from rewriter.deployment.rings import MIN_SITES, Ring
from rewriter.ops import Array


def new_keys() -> tuple[bytes, bytes]:
    """A private key and its public one, to be used once."""
    key = X25519PrivateKey.generate()
    return key.private_bytes_raw(), key.public_key().public_bytes_raw()


def check_public_key(key: bytes) -> None:
    try:
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(key))
    except ValueError:
        raise ValueError("no usable public key") from None


def masked(summands: Sequence[tuple[Ring, Array]], private_key: bytes, public_keys: Sequence[bytes]) -> list[bytes]:
    """What a site sends for its tensors. `public_keys` are those of all the sites in the sum."""
    key = X25519PrivateKey.from_private_bytes(private_key)
    own = key.public_key().public_bytes_raw()
    if own not in public_keys or not MIN_SITES <= len(set(public_keys)) == len(public_keys):
        raise ValueError(f"a secure sum needs the keys of {MIN_SITES} or more sites, this one among them, once each")
    totals = [ring.elements(tensor) for ring, tensor in summands]
    for other in set(public_keys) - {own}:
        secret = key.exchange(X25519PublicKey.from_public_bytes(other))
        for index, (ring, _) in enumerate(summands):
            mask = ring.uniform(_stream(secret, b"rewriter mask %d " % index + min(own, other) + max(own, other)))
            totals[index] = (ring.add if own < other else ring.subtract)(totals[index], mask)
    return [ring.to_bytes(total) for (ring, _), total in zip(summands, totals)]


def _stream(secret: bytes, purpose: bytes) -> Callable[[int], bytes]:
    # Each key makes one stream, so the nonce can be fixed.
    cipher = Cipher(algorithms.ChaCha20(HKDF(SHA256(), 32, None, purpose).derive(secret), bytes(16)), None).encryptor()
    return lambda size: cipher.update(bytes(size))
