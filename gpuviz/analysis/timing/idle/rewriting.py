"""Rewrites a user's line so that it no longer waits for the GPU. A line that is not safe to change gives None."""

from __future__ import annotations

import ast
import warnings

# Whatever is inside one of these needs a Python number now.
_NEEDS_A_NUMBER = (ast.IfExp, ast.JoinedStr, ast.Compare, ast.BoolOp, ast.Slice, ast.Lambda)
_COLLECTS = ("append", "extend", "update")
_REDUCTIONS = ("norm", "vector_norm", "sum", "mean", "std", "var", "max", "min", "amax", "amin", "median")


def _statement(text: str | None) -> ast.stmt | None:
    """None for part of a longer statement."""
    try:
        with warnings.catch_warnings(action="ignore"):
            (statement,) = ast.parse(text or "").body
    except (SyntaxError, ValueError, RecursionError):
        return None
    return None if (text or "").endswith(",") else statement


def _method(node: ast.AST) -> str | None:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def _spliced(text: str, edits: list[tuple[int, int, str]]) -> str:
    """Replace spans that are given, as `ast` gives them, in bytes of UTF-8."""
    source = text.encode()
    for start, end, new in sorted(edits, reverse=True):
        source = source[:start] + new.encode() + source[end:]
    return source.decode()


def _reads_an_element(call: ast.Call) -> bool:
    """Cloning a tensor's elements one by one is no faster than reading them. A constant key picks a whole value."""
    match call.func:
        case ast.Attribute(ast.Subscript(slice=index)):
            return not isinstance(index, ast.Constant)
    return False


def _names_a_number(statement: ast.stmt) -> bool:
    """Later lines may test such a variable or index with it, and a tensor there would wait for the GPU again."""
    match statement:
        case ast.Assign([ast.Name()], ast.List() | ast.ListComp() | ast.Dict() | ast.DictComp()):
            return False
        case ast.Assign(targets):
            return not all(isinstance(each, ast.Subscript) for each in targets)
    return False


def _stored_items(node: ast.AST) -> list[ast.Call] | None:
    """The calls of `.item()` in it, or None unless each one's value is only stored or added up."""
    if isinstance(node, ast.Call) and _method(node) == "item":
        is_nested = any(_method(inner) == "item" for inner in ast.walk(node.func))
        return None if is_nested or _reads_an_element(node) else [node]
    found: list[ast.Call] = []
    for child in ast.iter_child_nodes(node):
        if (inside := _stored_items(child)) is None:
            return None
        found += inside
    is_used = isinstance(node, (*_NEEDS_A_NUMBER, ast.Subscript, ast.comprehension, ast.Set, ast.SetComp))
    is_passed = isinstance(node, ast.Call) and _method(node) not in _COLLECTS
    is_formatted = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)
    return None if found and (is_used or is_passed or is_formatted) else found


def without_items(text: str | None) -> str | None:
    """The line with tensors in place of the numbers that it stores."""
    statement = _statement(text)
    if not text or not isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr) or _names_a_number(statement):
        return None
    edits = []
    for call in _stored_items(statement) or ():
        assert isinstance(call.func, ast.Attribute)
        # Anything but a fresh result may be a view, which would keep a large tensor alive and change along with it.
        is_fresh = _method(call.func.value) in _REDUCTIONS or isinstance(call.func.value, ast.BinOp)
        start = (call.func.end_col_offset or 0) - len("item")
        edits.append((start, call.end_col_offset or 0, "detach()" if is_fresh else "detach().clone()"))
    return _spliced(text, edits) if edits else None


def flat_list_in(text: str | None) -> str | None:
    """The name of the list that the line fills with single values from `.item()`."""
    match _statement(text):
        case ast.Assign([ast.Name(name)], ast.ListComp(value)) if _method(value) == "item":
            return name
        case ast.Expr(ast.Call(ast.Attribute(target, "append"), [value])) if _method(value) == "item":
            return ast.unparse(target) if isinstance(target, ast.Name | ast.Attribute) else None
    return None


def _goes_to_a_gpu(call: ast.Call) -> bool:
    if _method(call) != "to":
        return _method(call) == "cuda"
    targets = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "device")]
    # A copy to the host must stay blocking, or its result could be read too early.
    is_host = any(isinstance(each, ast.Constant) and each.value == "cpu" for each in ast.walk(call))
    return bool(targets) and not is_host and not ast.unparse(targets[0]).startswith(("torch.f", "torch.b", "torch.i"))


def non_blocking(text: str | None) -> str | None:
    """The line with `non_blocking=True` in each of its copies to a GPU that lacks it."""
    if not text or not (statement := _statement(text)):
        return None
    edits = []
    for call in ast.walk(statement):
        if isinstance(call, ast.Call) and _goes_to_a_gpu(call):
            if any(each.arg in ("non_blocking", None) for each in call.keywords) or len(call.args) > 2:
                continue
            ends = [each.end_col_offset or 0 for each in (*call.args, *(named.value for named in call.keywords))]
            close = (call.end_col_offset or 0) - 1
            has_comma = b"," in text.encode()[max(ends, default=close) : close]
            edits.append((close, close, ", non_blocking=True" if ends and not has_comma else "non_blocking=True"))
    return _spliced(text, edits) if edits else None
