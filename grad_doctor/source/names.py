"""Which names a piece of syntax reads and binds."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import wraps
from weakref import WeakKeyDictionary

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
GROWERS = {"append", "extend", "insert", "update", "add", "appendleft"}


def _remembered(analysis: Callable[[ast.AST], set[str]]) -> Callable[[ast.AST], set[str]]:
    known: WeakKeyDictionary[ast.AST, set[str]] = WeakKeyDictionary()

    @wraps(analysis)
    def answer(node: ast.AST) -> set[str]:
        if node not in known:
            known[node] = analysis(node)
        return set(known[node])

    return answer


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but stays out of the bodies of functions and classes."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        if not isinstance(current, _SCOPES):
            pending.extend(reversed(list(ast.iter_child_nodes(current))))


@_remembered
def binds(node: ast.AST) -> set[str]:
    found: set[str] = set()
    private: set[ast.AST] = set()
    for part in walk_scope(node):
        if isinstance(part, _COMPREHENSIONS):
            private.update(name for clause in part.generators for name in ast.walk(clause.target))
        elif isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load) and part not in private:
            found.add(part.id)
        elif isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.add(part.name)
        elif isinstance(part, ast.alias):
            found.add(part.asname or part.name.partition(".")[0])
    return found


@_remembered
def reads(node: ast.AST) -> set[str]:
    """Names read from the surrounding scope, also by the functions defined here."""
    found: set[str] = set()
    private: set[ast.AST] = set()
    for part in walk_scope(node):
        if isinstance(part, _COMPREHENSIONS):
            own = set().union(*(binds(clause.target) for clause in part.generators))
            first = set(ast.walk(part.generators[0].iter))
            private.update(
                n for n in ast.walk(part) if isinstance(n, ast.Name) and n.id in own and n not in first
            )
        elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load):
            found.update(() if part in private else [part.id])
        elif isinstance(part, ast.AugAssign) and isinstance(part.target, ast.Name):
            found.add(part.target.id)
        elif isinstance(part, _SCOPES):
            children = list(ast.iter_child_nodes(part))
            local = {a.arg for c in children if isinstance(c, ast.arguments) for a in parameters(c)}
            local.update(*map(binds, children))
            found |= set().union(*map(reads, children)) - local
    return found


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    every = [
        *arguments.posonlyargs,
        *arguments.args,
        arguments.vararg,
        *arguments.kwonlyargs,
        arguments.kwarg,
    ]
    return [argument for argument in every if argument]


@_remembered
def locals_of(function: ast.AST) -> set[str]:
    """Of a function or lambda: its parameters, and what it binds and does not declare to be outside it."""
    assert isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    body = ast.Module(function.body if isinstance(function.body, list) else [], [])
    declared = (node.names for node in walk_scope(body) if isinstance(node, ast.Global | ast.Nonlocal))
    return ({argument.arg for argument in parameters(function.args)} | binds(body)).difference(*declared)


def defined(node: ast.AST) -> str:
    """The name of a function or class."""
    return node.name if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) else ""


def root_name(node: ast.AST) -> str | None:
    """`a` for `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def changes(node: ast.AST) -> set[str]:
    """Names whose objects get an item, attribute or element."""
    found: set[str | None] = set()
    for part in walk_scope(node):
        if isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            found.add(root_name(part))
        elif (
            isinstance(part, ast.Call) and isinstance(part.func, ast.Attribute) and part.func.attr in GROWERS
        ):
            found.add(root_name(part.func.value))
    return {name for name in found if name}


def inputs(statements: list[ast.stmt]) -> set[str]:
    """Names that the statements read before they bind them."""
    needed: set[str] = set()
    bound: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.For | ast.AsyncFor):
            needed |= (reads(statement.iter) | (inputs(statement.body) - binds(statement.target))) - bound
        elif isinstance(statement, ast.While | ast.If):
            needed |= (reads(statement.test) | inputs(statement.body) | inputs(statement.orelse)) - bound
        elif isinstance(statement, ast.With):
            needed |= inputs(statement.body).union(*map(reads, statement.items)) - bound
        else:
            needed |= reads(statement) - bound
        if statement is not statements[-1]:  # or each `elif` would read all that follow it
            bound |= binds(statement)
    return needed


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c` and `a.b.c(...)`."""
    if isinstance(node, ast.Call):
        node = node.func
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def assigned(statement: ast.AST) -> dict[ast.expr, ast.expr]:
    """The value of each target of an assignment. `a, b = x, y` counts as `a = x` and `b = y`."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            if not any(isinstance(part, ast.Starred) for part in (*targets, *values)):
                return dict(zip(targets, values, strict=True))
        case ast.AnnAssign(target, _, ast.expr() as value):
            return {target: value}
    return dict.fromkeys(statement.targets, statement.value) if isinstance(statement, ast.Assign) else {}


def keyword(call: ast.AST, name: str) -> ast.keyword | None:
    return next((item for item in getattr(call, "keywords", ()) if item.arg == name), None)


def argument(call: ast.AST, index: int, name: str = "") -> ast.expr | None:
    if not isinstance(call, ast.Call):
        return None
    if index < len(call.args):
        return None if isinstance(call.args[index], ast.Starred) else call.args[index]
    found = keyword(call, name)
    return found.value if found else None


def receiver(node: ast.AST) -> ast.expr | None:
    """`a` for `a.b` and `a.b(...)`."""
    if isinstance(node, ast.Call):
        node = node.func
    return node.value if isinstance(node, ast.Attribute) else None
