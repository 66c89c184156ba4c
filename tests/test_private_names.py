"""Only two files name a private attribute of another library, so a new release of one is checked there."""

import ast
import re
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedModel

ROOT = Path(__file__).parents[1]
MAY = {"torch_private.py", "transformers_private.py"}
# Names that mixpass's own classes may use too, but only on `self`.
THEIRS = {*dir(nn.Module()), *dir(Tensor), *dir(PreTrainedModel), "_schema"}
# A named tuple's public API, then ATen ops that are named in a text, and the suffixes of a checkpoint's keys.
NOT_PRIVATE = {"_replace", "_asdict", "_fields", "_make", "_scaled_dot_product", "_unsafe_view"}
NOT_PRIVATE |= {"_packed", "_scale", "_zero_point", "_g_idx", "_global_scale", "_scale_2"}
# An override may call what it overrides. The others hold the standard library's names, and those of ops.
OPEN_OWNERS = {"super()", "os", "sys", "aten", "torch.ops"}


def defined(nodes):
    """The names that a file's classes give to their own methods and attributes."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.keyword):
            yield node.arg
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def foreign(nodes, ours):
    """The private names that are not ours, as attributes or as texts that could name one."""
    own = set(defined(nodes))
    pieces = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            owner = ast.unparse(node.value)
            name = "" if owner in OPEN_OWNERS or (owner == "self" and node.attr in own) else node.attr
        else:
            name = node.value if isinstance(node, ast.Constant) and node not in pieces else ""
        if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in ours:
            yield node.lineno, name


def test_no_other_file_names_a_private_attribute():
    files = {path.resolve() for folder in ("mixpass", "kernels", "patterns") for path in (ROOT / folder).rglob("*.py")}
    trees = {path: list(ast.walk(ast.parse(path.read_text()))) for path in sorted(files) if path.name not in MAY}
    ours = {name for nodes in trees.values() for name in defined(nodes)} - THEIRS | NOT_PRIVATE
    found = [f"{path}:{line}: {name}" for path in trees for line, name in foreign(trees[path], ours)]
    assert not found, "Give each a name in one of the two *_private.py files:\n" + "\n".join(found)
