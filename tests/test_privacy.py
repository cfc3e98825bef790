"""A leading underscore makes a name private to its package, and no module's name has one."""

import ast

import pytest

from support import REPOSITORY

ROOT = REPOSITORY / "pyplugins/arctune"
MODULES = sorted(ROOT.rglob("*.py"))
NAMED_TUPLE_API = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMED_TUPLE_API


def package_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def trespasses(package, tree, owners):
    """Imports of others' private names, and attributes that only other packages define."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            top, *below = (node.module or "").split(".")
            if top == "arctune" and below[:1] != [package]:
                yield from (alias.name for alias in node.names if is_private(alias.name))
        elif isinstance(node, ast.Attribute) and package not in owners.get(node.attr, {package}):
            yield node.attr


def test_no_module_has_a_private_name():
    assert [p for p in MODULES if any(map(is_private, p.relative_to(ROOT).parts))] == []


def test_no_package_uses_the_private_names_of_another():
    trees = {path: ast.parse(path.read_bytes()) for path in MODULES}
    owners = {}
    for path, tree in trees.items():
        for name in filter(is_private, defined_names(tree)):
            owners.setdefault(name, set()).add(package_of(path))
    found = [
        f"{path.relative_to(ROOT)}: {name}"
        for path, tree in trees.items()
        for name in trespasses(package_of(path), tree, owners)
    ]
    assert found == []


@pytest.mark.parametrize("code", ["from arctune.graph.storage import _read", "storage._read(path)"])
def test_a_trespass_is_noticed(code):
    owners = {"_read": {"graph"}}
    assert list(trespasses("train", ast.parse(code), owners)) == ["_read"]
    assert list(trespasses("graph", ast.parse(code), owners)) == []
