"""Fuzzes the readers of zips, pickles and per-token lists with atheris.

    python -m bench.fuzz_torch [SECONDS]

The corpus grows from run to run in build/fuzz-torch. An input that fails is saved there as
`crash-<hash>`, and is run again when its path is given in place of SECONDS.
"""

import contextlib
import io
import json
import os
import pickle
import pickletools
import sys
import warnings
import zipfile
from collections import UserDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import atheris
import numpy as np

with atheris.instrument_imports(include=["exporter"]):
    from bench.materialise import materialise
    from exporter.errors import DumpError
    from exporter.formats.torch import bulk, limits, memo
    from exporter.formats.torch.file import TorchFile
    from exporter.formats.torch.values import plain

ROOT = Path(__file__).parents[1]
SAMPLE_DUMPS = ROOT / "tests" / "data" / "runs"
WORK = ROOT / "build" / "fuzz-torch"
ZIP, PICKLE, BATCHES, PHRASES = TARGETS = range(4)
STORAGES = 4
LONGEST_SEED = 9000
OPTIONS = ["-timeout=20", "-rss_limit_mb=1024", "-entropic_scale_per_exec_time=1"]

NAMES = [
    *("_codecs encode", "numpy dtype", "torch FloatStorage", "torch BFloat16Storage", "env Status"),
    *("numpy._core.multiarray scalar", "numpy._core.multiarray _reconstruct", "builtins getattr"),
    *("numpy._core.numeric _frombuffer", "torch._utils _rebuild_tensor_v2", "builtins set"),
    *("collections OrderedDict", "collections Counter", "collections deque", "torch Size"),
]
TEXTS = ["", "latin1", "storage", "0", "f4", "U1", "S2", ">", "C", "data", "samples", "é" * 4100]
# Whole opcodes, so that most inputs get past the syntax. Memo ids are implicit.
VOCABULARY = [
    *(
        bytes([opcode])
        for opcode in b"(((01N\x88]]}}aesu)\x85\x86\x87tt\x8f\x90\x91\x93RRR\x81\x92bbQ"
    ),
    *[b"\x94"] * 8,
    *(b"h%c" % memo_id for memo_id in range(8)),
    *(b"c%s\n" % name.replace(" ", "\n").encode() for name in NAMES),
    *(pickletools.optimize(pickle.dumps(text, 2))[2:-1] for text in TEXTS),
    *(b"K\0", b"K\1", b"K\2", b"J\xff\xff\xff\xff", b"J\xff\xff\xff\x7f", b"C\4\xff\xff\xff\xff"),
    b"]\x94(" + b"K\1" * 30 + b"e",
]


def read_every_way(path: Path) -> None:
    """Fails on any exception but a `DumpError`."""
    with contextlib.suppress(DumpError), TorchFile(path) as file:
        with contextlib.suppress(DumpError):
            value = file.load()
            json.dumps(plain(value), allow_nan=False, ensure_ascii=False).encode()
            materialise(value)
        for record in list(file.samples())[-3:]:
            materialise(file.sample_at(record.offset, file.directory).fields)


def check_scans(content: bytes) -> None:
    """What a scan claims to have proved must be what `pickletools` finds there."""
    data = b"(" + content + b"."
    for items, end, *last_id in (bulk.scan_integers(data, 0), bulk.scan_strings(data, 0)):
        try:
            walked = [
                (op.name, argument) for op, argument, _ in pickletools.genops(data[:end] + b".")
            ]
        except UnicodeDecodeError:  # Skipped text is not decoded until it is loaded.
            continue
        found = sum(name not in ("MARK", "APPENDS", "LONG_BINPUT", "STOP") for name, _ in walked)
        ids = [None] + [argument for name, argument in walked if name == "LONG_BINPUT"]
        if items != found or last_id not in ([], ids[-1:]):
            raise AssertionError(f"a scan found {items} items and id {last_id}, not {found}, {ids}")


def phrased(choices: bytes) -> bytes:
    """A dump whose samples are the opcodes that `choices` picks."""
    body = b"".join(VOCABULARY[choice % len(VOCABULARY)] for choice in choices)
    return b"\x80\4}\x8c\7samples](" + body + b"es."


def zipped(pickled: bytes) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("dump/data.pkl", pickled)
        for key in range(STORAGES):
            archive.writestr(f"dump/data/{key}", bytes(range(256)))
    return stream.getvalue()


def seeds() -> Iterator[tuple[int, bytes]]:
    for path in sorted(SAMPLE_DUMPS.rglob("*.pt")):
        yield ZIP, path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            yield PICKLE, archive.read(archive.namelist()[0])
    pieces = [str(number % 300) for number in range(260)]
    tokens = [number**2 for number in range(300)]
    arrays = [np.float32(1), np.str_("a"), np.array(2), np.eye(2), np.array(["a"]), {1}, (1, 2)]
    for protocol in (2, 4, 5):
        for shared in (pieces, tokens, arrays, "e" * 4100, bytes(4100)):
            rows = [{"a": shared, "b": shared[1]}, {"a": shared, "b": shared[-1]}]
            yield PICKLE, pickle.dumps({"samples": rows}, protocol)
        objects = [SimpleNamespace(metadata=UserDict(a=1)), {"top": [[] for _ in range(1100)]}]
        yield PICKLE, pickle.dumps({"samples": objects}, protocol)
    for choice in range(len(VOCABULARY)):
        yield PHRASES, bytes([choice])
    yield BATCHES, b"K\1MKeJKMJee(M(eKKe"
    yield BATCHES, b"hejh(jeX\2\0\0\0hXr\7\1\0\0e(X\0\0\0\0r\x08\1\0\0hhe"


def try_input(data: bytes) -> None:
    """The first byte chooses the target."""
    target, content = sum(data[:1]) % len(TARGETS), data[1:]
    if target == BATCHES:
        check_scans(content)
        return
    if target != ZIP:
        content = zipped(phrased(content) if target == PHRASES else content)
    path = WORK / f"{os.getpid()}.pt"
    path.write_bytes(content)
    try:
        read_every_way(path)
    finally:
        path.unlink()


def main(arguments: list[str]) -> None:
    warnings.simplefilter("error")
    limits.LOADED_BYTES = limits.MIB  # Loading a gigabyte is allowed, but teaches nothing.
    memo.KEPT_WEIGHT = 2000  # So that small inputs make the memo forget, too.
    memo.Memo.sample_is_heavy = lambda _: True  # type: ignore[assignment]  # And drop list items.
    corpus = WORK / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (target, content) in enumerate(seeds()):
        if len(content) <= LONGEST_SEED:
            (corpus / f"seed-{number}").write_bytes(bytes([target]) + content)
    argument = arguments[0] if arguments else "60"
    job = [f"-max_total_time={argument}", str(corpus)] if argument.isdigit() else [argument]
    atheris.Setup([sys.argv[0], *OPTIONS, f"-artifact_prefix={WORK}/", *job], try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1:])
