"""Finding the private names of other packages that our source uses."""

import ast
import re

from tests.support.processes import ROOT

_PRIVATE = re.compile(r"_\w*[A-Za-z0-9]")  # not `__init__`, nor Hydra's `_target_`
_OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}  # public, despite their spelling
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "overridden")


def borrowed_names():
    """Private attributes and imports that the package reads and never defines, and private methods it overrides."""
    nodes = [node for path in (ROOT / "nemo_ext").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    used, defined = ({name for node in nodes for name in find(node)} for find in (_used, _defined))
    through_super = {node.attr for node in nodes if isinstance(node, ast.Attribute) and _is_super(node.value)}
    return {name for name in (used - defined - _OF_NAMED_TUPLES) | through_super if _PRIVATE.fullmatch(name)}


def _used(node):
    if isinstance(node, ast.Attribute):
        yield node.attr
    elif isinstance(node, ast.ImportFrom) and not node.module.startswith("nemo_ext"):
        yield from (*node.module.split("."), *(alias.name for alias in node.names))
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in _BY_NAME:
        yield from (argument.value for argument in node.args[1:2] if isinstance(argument, ast.Constant))


def _defined(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    if isinstance(node, ast.ClassDef):
        for statement in node.body:
            targets = getattr(statement, "targets", [getattr(statement, "target", None)])
            yield from (target.id for target in targets if isinstance(target, ast.Name))
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self":
        yield node.attr


def _is_super(node):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"
