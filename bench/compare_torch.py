"""Checks that the reader finds in a file what `torch.load` finds.

    python -m bench.compare_torch [FILES]

Without FILES it checks the sample dumps and generated ones. `torch.load` runs whatever a file
names, so give it only files that you trust.
"""

import enum
import pickle
import sys
import tempfile
import types
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import torch_dumps
from bench.materialise import materialise
from exporter.errors import DumpError
from exporter.formats.torch.file import TorchFile
from exporter.formats.torch.values import Lazy, Placeholder

SAMPLE_DUMPS = Path(__file__).parents[1] / "tests" / "data" / "runs"
SHOWN_DIFFERENCES = 5


class Missing:
    """Stands in for a class of the trainer that is not installed here, and takes what it gets."""

    def __init__(self, *args: Any) -> None:
        self.content: Any = args[0] if len(args) == 1 else None

    def __new__(cls, *_: Any) -> "Missing":
        instance = super().__new__(cls)
        instance.content = None
        return instance

    def extend(self, items: list[Any]) -> None:
        self.content = [*(self.content or []), *items]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.content = {**(self.content or {}), key: value}

    def __setstate__(self, state: Any) -> None:
        pass


class TolerantUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except ImportError:
            return Missing


def load_with_torch(path: Path) -> Any:
    module = types.ModuleType("tolerant_pickle")
    vars(module)["Unpickler"] = TolerantUnpickler
    return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)


def differences(ours: Any, theirs: Any, where: str) -> Iterator[str]:
    theirs = _as_documented(theirs)
    if isinstance(ours, Lazy):
        lazy, ours = ours, ours.load()
        if hasattr(lazy, "__len__") and len(lazy) != len(ours):
            yield f"{where}: len() is {len(lazy)}, but {len(ours)} items load"
    if isinstance(theirs, dict) and isinstance(ours, dict) and list(ours) == list(theirs):
        for key, value in theirs.items():
            yield from differences(ours[key], value, f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple) and isinstance(ours, list | tuple):
        if len(ours) != len(theirs):
            yield f"{where}: {len(ours)} items, but torch has {len(theirs)}"
        for position, (our, their) in enumerate(zip(ours, theirs, strict=False)):
            yield from differences(our, their, f"{where}[{position}]")
    elif not _equal(ours, theirs):
        yield f"{where}: {ours!r:.80}, but torch has {theirs!r:.80}"


def _as_documented(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
    if isinstance(value, np.ndarray | np.generic) and (not value.shape or value.dtype == object):
        return value.tolist()
    if isinstance(value, Missing) and value.content is not None:
        return value.content
    return value.value if isinstance(value, enum.Enum) else value


def _equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Placeholder):
        return type(theirs) not in (
            str,
            bytes,
            int,
            float,
            bool,
            list,
            dict,
            np.ndarray,
            type(None),
        )
    if isinstance(theirs, np.ndarray):
        layouts = [(array.dtype, array.shape) for array in (np.asarray(ours), theirs)]
        return layouts[0] == layouts[1] and ours.tobytes() == theirs.tobytes()
    if isinstance(theirs, set | frozenset):
        return set(materialise(ours)) == theirs
    return repr(ours) == repr(theirs)


def check(path: Path) -> Iterator[str]:
    theirs = load_with_torch(path)
    with TorchFile(path) as file:
        if not (isinstance(theirs, dict) and isinstance(theirs.get("samples"), list)):
            yield from differences(file.load(), theirs, "file")
            return
        samples = theirs.pop("samples")
        records = list(file.samples())
        yield from differences([record.fields for record in records], samples, "samples")
        yield from differences(file.header, theirs, "header")
        # From the last to the first, so that what a sample shares has to be looked up.
        for position, (record, sample) in [*enumerate(zip(records, samples, strict=False))][::-1]:
            alone = file.sample_at(record.offset, file.directory)
            yield from differences(alone.fields, sample, f"sample {position} read alone")
            if alone.digest != record.digest:
                yield f"sample {position} read alone: another digest"


def generate(folder: Path) -> Iterator[Path]:
    yield torch_dumps.make_plain(folder / "plain.pt", samples=1100, tokens=256)
    yield torch_dumps.make_routed(folder / "routed.pt", samples=8)
    yield torch_dumps.make_relax(folder / "relax.pt", samples=24)
    yield torch_dumps.make_agent(folder / "agent.pt", samples=200, tokens=2048)
    top = [[(-k / 8, n + k, None) for k in range(20)] for n in range(40_000)]
    torch.save({"samples": [{"top": top, "index": 0}, {"index": 1}]}, folder / "top-20.pt")
    yield folder / "top-20.pt"
    grid = torch.arange(24).reshape(4, 6)
    dtypes = "float64 float32 float16 bfloat16 int32 int16 int8 uint8 uint16 uint32 bool"
    tensors = [grid.to(getattr(torch, dtype)) for dtype in dtypes.split()]
    views = [
        view for t in tensors for view in (t, t.T, t[1:, ::2], t[2, 3], t[:0], t[0].expand(2, 6))
    ]
    value = {"views": views, "parameter": torch.nn.Parameter(torch.ones(2)), "size": grid.shape}
    for protocol in (2, 4, 5):
        path = folder / f"tensors-protocol-{protocol}.pt"
        torch.save(value, path, pickle_protocol=protocol)
        yield path


def main(arguments: list[str]) -> int:
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(argument) for argument in arguments]
        for path in paths or [*sorted(SAMPLE_DUMPS.rglob("*.pt")), *generate(Path(folder))]:
            try:
                found = list(islice(check(path), SHOWN_DIFFERENCES))
            except DumpError as error:
                found = [f"{type(error).__name__}: {error}"]
            print("DIFFERS" if found else "equal  ", "\n    ".join([str(path), *found]))
            failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
