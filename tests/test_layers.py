"""The shape of the package: which way imports point, and who reaches into whom."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the top down. A layer may import from those after it.
LAYERS = [
    *("__main__", "cli", "endpoint", "evaluation", "agent", "mask"),
    *("backends", "engine", "constraint"),
    *("prompt", "formats", "tokenizer", "repair", "tools", "schema", "choice", "turn", "errors"),
    "loading",
]
MOST_PRIVATE_USES = 20


def _module(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TREES = {_module(path): ast.parse(path.read_text()) for path in ROOT.glob("masking/**/*.py")}


def imports(module):
    """Those in functions and under TYPE_CHECKING count too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                if node.module in TREES and alias.name != "__version__":
                    yield submodule if submodule in TREES else node.module


def depth(module):
    return -1 if module == "masking" else LAYERS.index(module.split(".")[1])


def test_imports_point_down():
    edges = [(module, imported) for module in TREES for imported in imports(module)]
    assert len(edges) > len(TREES)
    assert [(a, b) for a, b in edges if depth(b) < depth(a)] == []


def test_imports_form_no_circle():
    graph = {module: set(imports(module)) for module in TREES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_objects_seldom_reach_into_each_other():
    uses = [
        f"{module}:{node.lineno} {ast.unparse(node)}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node.value) not in ("self", "cls")
    ]
    assert len(uses) <= MOST_PRIVATE_USES, "\n".join(uses)
