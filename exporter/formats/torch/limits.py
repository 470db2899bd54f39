"""What a file may ask of the reader. docs/files.md lists these."""

from exporter.errors import Unreadable

MIB = 1 << 20

NESTING = 200
ZIP_DIRECTORY_BYTES = 32 * MIB
NAME_BYTES = 512
INTEGER_BYTES = 1024
KEY_PARTS = 64
DIMENSIONS = 32
LOADED_BYTES = 1024 * MIB

# Memory is reckoned, not measured: an opcode that is not stepped over weighs as much as the empty
# dict it could make, plus its own bytes.
OPCODE_WEIGHT = 72
LAZY_WEIGHT = 1024
SAMPLE_WEIGHT = 256 * MIB


def too_deep() -> Unreadable:
    return Unreadable(f"values are nested more than {NESTING} deep")


def check_loadable(size: int) -> None:
    if size > LOADED_BYTES:
        raise Unreadable(f"a value of {size:,} bytes is over the limit of {LOADED_BYTES:,}")
