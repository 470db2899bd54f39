"""The package's shape: its import order and its docstrings."""

import ast
from graphlib import TopologicalSorter

from tests.support.tools import REPO

LAYERS = [
    {"__version__", "errors", "text", "colours", "masking"},
    {"logs"},
    *(
        {name}
        for name in ("storage", "formats", "trainers", "signals", "phrases", "detect", "config")
    ),
    *({name} for name in ("ledger", "status", "transcripts", "ingest", "queries")),
    *({name} for name in ("metrics", "service", "receivers", "notify", "web", "commands", "cli")),
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(REPO).with_suffix("").parts): ast.parse(path.read_text())
    for path in (REPO / "exporter").rglob("*.py")
}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_package_imports_only_from_those_before_it():
    backward = [
        (module, imported)
        for module, tree in MODULES.items()
        for imported in imports_of(tree)
        if imported.startswith("exporter.")
        and LAYER_OF[imported.split(".")[1]] > LAYER_OF[module.split(".")[1]]
    ]
    assert backward == []


def test_no_modules_import_each_other():
    graph = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in imports_of(tree)}
        for module, tree in MODULES.items()
    }
    assert set(TopologicalSorter(graph).static_order()) >= set(MODULES)


def test_every_public_class_has_a_docstring():
    bare = [
        f"{module}.{node.name}"
        for module, tree in MODULES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert bare == []
