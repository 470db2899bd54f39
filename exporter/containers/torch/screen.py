"""Quick looks at the pickle that spare the machine files it has no use for."""

import zlib

from exporter.containers.torch import opcodes as op
from exporter.containers.torch.source import Entry
from exporter.errors import NotADump, Unreadable

# The key with the end of its length before it, in four bytes or in one.
_KEYS = (b"\0samples", b"\7samples")


def check_protocol(pickle: Entry) -> None:
    opcode, version = pickle.read(0, 2)
    if opcode != op.PROTO or not 2 <= version <= 5:
        raise Unreadable(f"{pickle.name} is not a pickle of protocol 2 to 5 (torch.save uses 2)")


def check_mentions_samples(pickle: Entry) -> None:
    """A dump passes on its first chunk, and a checkpoint fails at the speed of a search."""
    crc, carried = 0, b""
    for chunk in pickle.chunks(0, pickle.size):
        text = carried + chunk
        if any(key in text for key in _KEYS):
            return
        crc, carried = zlib.crc32(chunk, crc), text[-len(_KEYS[0]) :]
    if pickle.crc not in (0, crc):
        raise Unreadable(f"{pickle.name} is damaged: it does not match its checksum")
    raise NotADump('no "samples" at the top of the file')
