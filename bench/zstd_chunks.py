"""Writes zstd's seekable format, which the zstandard package does not."""

import struct

import zstandard


def seekable_zstd(text: bytes, frame_size: int = 4 << 20, checksums: bool = False) -> bytes:
    """Independent frames and a seek table, as prime-rl seals a chunk."""
    pieces = [text[start : start + frame_size] for start in range(0, len(text), frame_size)]
    frames = [zstandard.ZstdCompressor(write_checksum=True).compress(piece) for piece in pieces]
    table = b"".join(
        struct.pack("<II", len(frame), len(piece)) + bytes(4 * checksums)
        for frame, piece in zip(frames, pieces, strict=True)
    )
    table += struct.pack("<IBI", len(frames), 0x80 * checksums, 0x8F92EAB1)
    return b"".join(frames) + struct.pack("<II", 0x184D2A5E, len(table)) + table
