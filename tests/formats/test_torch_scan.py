"""The vector scans may give up, but what they claim is exact."""

import pickle
import random

import pytest

from exporter.formats.torch import bulk

# Values are made of the bytes that the scans take for opcodes, among a share of harmless ones.
LOOKALIKES = b"KMJXhjre(\0"


def batches(rng, item):
    """Bytes that start with some batches, and the items and memo id at the end of each."""
    data, items, last_id, ends = b"", 0, None, {0: (0, None)}
    for _ in range(rng.randrange(1, 4)):
        data += b"("
        for _ in range(rng.randrange(1, 12)):
            stored = item()
            data, items = data + stored, items + 1
            if stored.startswith(b"X"):
                last_id = int.from_bytes(stored[-4:], "little")
        data += b"e"
        ends[len(data)] = items, last_id
    return data + b"N" + bytes(rng.choices(LOOKALIKES, k=rng.randrange(30))), ends


@pytest.mark.parametrize("harmless", [0, 10, 100])
def test_scans_are_exact_on_values_that_look_like_opcodes(harmless):
    rng = random.Random(harmless)

    def noise(size):
        return bytes(rng.choices(LOOKALIKES + b"a" * harmless, k=size))

    def integer():
        return rng.choice([b"K" + noise(1), b"M" + noise(2), b"J" + noise(4)])

    def string():
        text = rng.choice([noise(rng.randrange(6)), b"X\0\0\0\0r" + noise(4)])
        new = b"X" + len(text).to_bytes(4, "little") + text + b"r" + noise(4)
        return rng.choice([new, b"h" + noise(1), b"j" + noise(4)])

    proved = 0
    for _ in range(1500):
        data, ends = batches(rng, integer)
        items, end = bulk.scan_integers(data, 0)
        assert items == ends[end][0]
        proved += bool(end)
        data, ends = batches(rng, string)
        items, end, last_id = bulk.scan_strings(data, 0)
        assert (items, last_id) == ends[end]
        proved += bool(end)
    assert proved > 500


def test_ordinary_token_ids_are_proved_in_one_scan():
    rng = random.Random(0)
    data = pickle.dumps([int(150_000 * rng.random() ** 4) for _ in range(8192)], 2)
    assert bulk.scan_integers(data, data.index(b"(")) == (8192, len(data) - 1)


def test_ordinary_token_strings_are_proved_in_one_scan():
    rng = random.Random(0)
    earlier = [str(number) for number in range(300)]
    words = [rng.choice([" the", " high", "j", ".", "问题"]).encode().decode() for _ in range(4000)]
    data = pickle.dumps((earlier, words), 2)
    items, end, _ = bulk.scan_strings(data, data.index(b"e]r") + 7)
    assert (items, data[end : end + 1]) == (4000, pickle.TUPLE2)
