"""What stands in for the calls that a pickle asks for. A name is only ever compared."""

import sys
from typing import Any

from exporter.containers.torch import arrays, limits, strings, tensors
from exporter.containers.torch.archive import Archive
from exporter.containers.torch.values import LazyBytes, LazyList, LazyText, Placeholder

ENCODE = "_codecs.encode"

_OLD_MODULES = {"__builtin__.": "builtins.", "numpy.core.": "numpy._core."}


def named(name: str) -> Placeholder:
    if len(name) > limits.NAME_BYTES:
        raise ValueError(f"a class name is longer than {limits.NAME_BYTES} bytes")
    for old, new in _OLD_MODULES.items():
        if name.startswith(old):
            name = new + name.removeprefix(old)
    return Placeholder(name, called=False)


def name_of(callee: Any) -> str:
    return callee.name if isinstance(callee, Placeholder) else "object"


def call(callee: Any, args: tuple[Any, ...], archive: Archive) -> Any:
    name = name_of(callee)
    match name, args:
        case "_codecs.encode", (str() | LazyText() as text, "latin1"):
            return strings.as_latin1(text)
        case "numpy._core.multiarray.scalar", (dtype, content):
            return arrays.scalar(dtype, content)
        case "numpy._core.numeric._frombuffer", (content, dtype, shape, "C" | "F" as order):
            return arrays.array(shape, dtype, order == "F", content)
        case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3", _:
            return tensors.tensor(archive, args)
        case "torch._utils._rebuild_parameter" | "torch.Size", (value, *_):
            return value
        case "collections.OrderedDict" | "collections.defaultdict", _:
            return {}
        case "collections.deque", () | ((), _):
            return []
        case "collections.Counter", (dict(counts),):
            return counts
        case "builtins.set" | "builtins.frozenset", (list() | LazyList() as members,):
            return members
        case "builtins.bytes" | "builtins.bytearray", ():
            return b""
        case "builtins.bytearray", (bytes() | LazyBytes() as content,):
            return content
        case "builtins.getattr", (Placeholder(called=False) as owner, str(attribute)):
            # Some Python versions pickle an enum member by name, which leaves no value to give.
            return attribute if attribute.isupper() else named(f"{owner.name}.{attribute}")
        case _, (str() | int() | float() as value,) if _may_be_enum(name):
            return value
    return Placeholder(name, args)


def with_state(target: Any, state: Any) -> Any:
    """`target` after BUILD. The attributes of a dict or list subclass are dropped."""
    if not isinstance(target, Placeholder):
        return target
    match target.name, state:
        case "numpy._core.multiarray._reconstruct", (_, shape, dtype, fortran_order, content):
            return arrays.array(shape, dtype, fortran_order is True, content)
    target.state = state
    return target


def _may_be_enum(name: str) -> bool:
    """A member is pickled as its class called with its value; the file says no more than that."""
    class_name = name.rpartition(".")[2].lstrip("_")
    return (
        class_name[:1].isupper()
        and not class_name.endswith(("Error", "Exception"))
        and name.partition(".")[0] not in sys.stdlib_module_names
    )
