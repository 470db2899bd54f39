"""Finds and calls the user's own functions. Only a worker process ever imports them."""

import ast
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from exporter.formats.format import Progress
from exporter.masking import masked
from exporter.text import encodable, shortened

NAME = re.compile(r"(?:.+\.py|\w+(?:\.\w+)*):\w+")


class Fault(NamedTuple):
    """Why a function gave no value."""

    cause: str
    message: str = ""
    """It may quote the sample, so it is for the log alone."""

    def __str__(self) -> str:
        return ": ".join(filter(None, self))


def located(name: str, folder: str) -> tuple[str, str]:
    """The name with its file's whole path if that is in the folder, and a hash of its code."""
    module, _, function = name.rpartition(":")
    is_file = module.endswith(".py")
    path = os.path.join(folder, os.path.expanduser(module) if is_file else f"{module}.py")
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        # It may be installed. If not, importing it names the cause.
        return f"{path}:{function}" if is_file or os.path.exists(path) else name, ""
    own = [ast.unparse(each) for each in statements if getattr(each, "name", None) == function]
    return f"{path}:{function}", xxh3_64_hexdigest("".join(own).encode())


def call(name: str, samples: list[bytes], progress: Progress) -> Iterator[Any]:
    """Yields None or a Fault for the import, and then a value or a Fault for each sample."""
    try:
        function = _imported(name)
    except (Exception, SystemExit) as error:
        yield _fault(error)
        return
    yield None
    for sample in samples:
        try:
            yield _plain(function(msgspec.json.decode(sample)))
        except (Exception, SystemExit) as error:
            yield _fault(error)


@cache
def _imported(name: str) -> Callable[[Any], Any]:
    # What it prints must not end up in the output of `report` or `samples`.
    os.dup2(2, 1)
    sys.dont_write_bytecode = True
    module, _, attribute = name.rpartition(":")
    if module.endswith(".py"):
        os.stat(module)
        folder, module = os.path.split(module.removesuffix(".py"))
        sys.path.insert(0, folder)
    function: Callable[[Any], Any] = getattr(import_module(module), attribute)
    if not callable(function):
        raise TypeError(f"{attribute} is not a function")
    return function


def _plain(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, str):
        return str(value)
    return Fault(f"it returned a {type(value).__name__}, not a boolean, a number, text or None")


def _fault(error: BaseException) -> Fault:
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename != __file__ and "importlib" not in f.filename]
    place = f" ({os.path.basename(own[0].filename)}:{own[0].lineno})" if own else ""
    cause = encodable(f"it raised {type(error).__name__}{place}")
    return Fault(cause, encodable(shortened(masked(str(error)), 300)))
