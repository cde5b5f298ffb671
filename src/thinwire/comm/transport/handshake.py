"""How a control connection opens, and its frames. Each side proves the secret without sending it."""

import asyncio
import hmac
import json
import secrets
import struct
from typing import Any

PROTOCOL_VERSION = 2
MAX_FRAME_BYTES = 2**22
_MAGIC = b"thinwire"
_GREETING = struct.Struct("<8sH16s")  # the magic, the version and a nonce
_LENGTH = struct.Struct("<I")
_PROOF_BYTES = 32
_WELCOME, _GO_AWAY = b"+", b"-"

Reader = asyncio.StreamReader
Writer = asyncio.StreamWriter


class RefusedError(Exception):
    """The other side is not one of us. The message completes a sentence that starts with its address."""


async def open_as_caller(reader: Reader, writer: Writer, secret: bytes) -> None:
    ours, theirs = await _greet(reader, writer)
    writer.write(_proof(secret, b"caller", ours + theirs))
    is_welcome = await reader.readexactly(1) == _WELCOME
    expected = _proof(secret, b"listener", ours + theirs)
    if not is_welcome or not hmac.compare_digest(await reader.readexactly(_PROOF_BYTES), expected):
        raise RefusedError("has another secret")


async def open_as_listener(reader: Reader, writer: Writer, secret: bytes) -> None:
    """The caller proves itself first, so that a stranger gets nothing to guess the secret from."""
    ours, theirs = await _greet(reader, writer)
    expected = _proof(secret, b"caller", theirs + ours)
    if not hmac.compare_digest(await reader.readexactly(_PROOF_BYTES), expected):
        writer.write(_GO_AWAY)
        raise RefusedError("has another secret")
    writer.write(_WELCOME + _proof(secret, b"listener", theirs + ours))


async def _greet(reader: Reader, writer: Writer) -> tuple[bytes, bytes]:
    nonce = secrets.token_bytes(16)
    writer.write(_GREETING.pack(_MAGIC, PROTOCOL_VERSION, nonce))
    magic, version, their_nonce = _GREETING.unpack(await reader.readexactly(_GREETING.size))
    if magic != _MAGIC:
        raise RefusedError("is not a thinwire worker")
    if version != PROTOCOL_VERSION:
        raise RefusedError(
            f"speaks version {version} of thinwire's control protocol, and this worker version "
            f"{PROTOCOL_VERSION}: install the same release on all"
        )
    return nonce, their_nonce


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


def frame(message: dict[str, Any]) -> bytes:
    payload = json.dumps(message, separators=(",", ":")).encode()
    return _LENGTH.pack(len(payload)) + payload


async def read_frame(reader: Reader) -> dict[str, Any]:
    [length] = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    if length > MAX_FRAME_BYTES:
        raise ValueError(f"a frame of {length} bytes is too long")
    return dict(json.loads(await reader.readexactly(length)))
