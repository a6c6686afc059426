"""Ways to rewrite a case's notebook without changing its meaning.

Each statement carries the lines that it came from, so that a blamed line can be traced to the original.
"""

import ast
import builtins
import collections
import copy
import hashlib
import itertools
import re

import numpy as np
import torch

from grad_doctor.source import magics, names

_JUDGES = ("check", "remember", "keeps")
_LIBRARY = (torch, torch.Tensor, torch.nn.Linear, torch.optim.SGD, torch.distributions.Normal, np, np.ndarray)
_LIBRARY_NAMES = set().union(
    *map(dir, (*_LIBRARY, dict, list, set, str, collections.deque, torch.amp.GradScaler))
)


class Cell:
    def __init__(self, body, magic=""):
        self.body = body
        self.magic = magic
        """The line of a cell magic, and its body too if that is not Python."""

    def text(self):
        return self.magic + ast.unparse(ast.fix_missing_locations(ast.Module(self.body, [])))


class Notebook:
    """A case as syntax trees. The code that judges a fix follows every change of a name."""

    def __init__(self, case, rewrites=()):
        self._original = case
        self._serial = itertools.count(1)
        self.cells = [_read(text, number) for number, text in enumerate(case["cells"])]
        self.judges = {key: Cell(ast.parse(case[key]).body) for key in _JUDGES if key in case}
        self.error = case.get("error", "")
        for rewrite in rewrites:
            rewrite(self)
        self.case = self.printed() if rewrites else case

    def printed(self):
        judges = {key: cell.text() for key, cell in self.judges.items()}
        return {**self._original, **judges, "cells": [cell.text() for cell in self.cells]}

    def origins(self, cell, line):
        """The original cells and first lines of the innermost statement at this place."""
        printed = magics.parse(magics.split_lines(self.case["cells"][cell])).body
        pairs = zip(_walk(printed, ast.stmt), _walk(self.cells[cell].body, ast.stmt), strict=True)
        around = [old for new, old in pairs if _first_line(new) <= line <= new.end_lineno]
        return _origins(around[-1])

    def nodes(self, kind=ast.AST):
        return _walk([statement for cell in self.cells for statement in cell.body], kind)

    def judging_nodes(self, kind=ast.AST):
        return _walk([statement for cell in self.judges.values() for statement in cell.body], kind)

    def all_nodes(self, kind=ast.AST):
        return self.nodes(kind) + self.judging_nodes(kind)

    def blocks(self):
        """Every list of statements but the bodies of classes, where a new name would be a new attribute."""
        holders = [node for node in self.nodes(ast.stmt) if not isinstance(node, ast.ClassDef)]
        inner = [getattr(node, field, []) for node in holders for field in ("body", "orelse")]
        return [*(cell.body for cell in self.cells), *inner]

    def quoted(self):
        """Names that something other than the notebook's code may know: a string, a file or the error."""
        texts = [self.error, *self._original.get("files", {}).values(), *(c.magic for c in self.cells)]
        words = set(re.findall(r"\w+", " ".join(texts)))
        strings = {node.value for node in self.all_nodes(ast.Constant) if isinstance(node.value, str)}
        return words | {word.partition("Backward")[0] for word in words} | strings

    def fresh(self, stem):
        return f"{stem}_{next(self._serial)}"


def _read(text, number):
    lines = magics.split_lines(text)
    body = magics.parse(lines).body
    for node in _walk(body, ast.stmt):
        node.origins = frozenset({(number, node.lineno)})
    head = "".join(f"{line}\n" for line in lines[: magics.header_length(lines)] if line.strip())
    return Cell(body, head if body else text)


def _walk(body, kind=ast.AST):
    return [node for statement in body for node in ast.walk(statement) if isinstance(node, kind)]


def _first_line(node):
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _origins(node):
    return getattr(node, "origins", frozenset())


def _statement(code, *like):
    [node] = ast.parse(code).body
    node.origins = frozenset().union(*map(_origins, like))
    return node


def _expression(code):
    return ast.parse(code, mode="eval").body


def _hold(book, block, statement, value, stem):
    """Computes `value` just before the statement, and returns the name that holds it."""
    name = book.fresh(stem)
    block.insert(block.index(statement), _statement(f"{name} = ({ast.unparse(value)})", statement))
    return _expression(name)


def _rename(book, new):
    for node in book.all_nodes():
        for field in ("id", "arg", "name"):
            if not isinstance(node, ast.keyword | ast.alias) and getattr(node, field, None) in new:
                setattr(node, field, new[getattr(node, field)])
        if isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [new.get(name, name) for name in node.names]


def _own_names(book):
    """Names that the notebook binds other than by importing."""
    stored = {node.id for node in book.all_nodes(ast.Name) if not isinstance(node.ctx, ast.Load)}
    return stored | {node.arg for node in book.all_nodes(ast.arg)} | set(map(names.defined, book.all_nodes()))


def _methods(book):
    """Each plain method, with its class."""
    members = [(cls, node) for cls in book.nodes(ast.ClassDef) for node in cls.body]
    return [
        (cls, node)
        for cls, node in members
        if isinstance(node, ast.FunctionDef)
        and [argument.arg for argument in node.args.args[:1]] == ["self"]
        and not node.name.startswith("__")
    ]


def _overrides(book):
    """The methods that a library's base class may call, by name and with keywords."""
    known = {"Module", *(cls.name for cls in book.nodes(ast.ClassDef))}
    heirs = (cls for cls in book.nodes(ast.ClassDef) if set(map(names.last_name, cls.bases)) - known)
    members = (node for cls in heirs for node in cls.body if isinstance(node, ast.FunctionDef))
    return [method for method in members if not (method.name.startswith("__") or method.decorator_list)]


def _fixed_names(book):
    fixed = {node.arg for node in book.all_nodes(ast.keyword)} | set(vars(builtins)) | {"_", ""}
    fixed |= {node.attr for node in book.all_nodes(ast.Attribute)} | book.quoted()
    fixed |= {argument.arg for method in _overrides(book) for argument in method.args.args[1:]}
    fixed = fixed.union(*map(names.binds, book.all_nodes(ast.alias)))
    return fixed.union(*(names.binds(node) for cls in book.all_nodes(ast.ClassDef) for node in cls.body))


def rename_variables(book):
    free = sorted(_own_names(book) - _fixed_names(book))
    _rename(book, {name: f"név{number}" for number, name in enumerate(free)})


def reuse_names(book):
    """Each function's locals, `self` among them, take the names of globals that it does not use."""
    fixed = _fixed_names(book)
    spare = sorted(set().union(*(names.binds(node) for cell in book.cells for node in cell.body)) - fixed)
    functions = book.nodes(ast.FunctionDef)
    inner = {node for function in functions for node in _walk(function.body, ast.FunctionDef)}
    for turn, function in enumerate(node for node in functions if node not in inner):
        parts = _walk([function], ast.Name | ast.arg)
        taken = {getattr(part, "id", None) or part.arg for part in parts}
        outside = names.reads(function.args).union(*map(names.reads, function.decorator_list))
        outside = outside.union(*(node.names for node in _walk([function], ast.Global | ast.Nonlocal)))
        outside |= set(map(names.defined, _walk([function])))
        own = sorted(names.locals_of(function) - fixed - outside)
        free = [name for name in spare[turn:] + spare[:turn] if name not in taken | outside]
        new = dict(zip(own, free + [book.fresh("local") for _ in own], strict=False))
        for part in parts:
            field = "id" if isinstance(part, ast.Name) else "arg"
            setattr(part, field, new.get(getattr(part, field), getattr(part, field)))


def rename_methods(book):
    """The notebook's own methods get other names. `forward` becomes `encode`, with `forward = encode`."""
    fixed = _LIBRARY_NAMES | book.quoted() | {node.id for node in book.all_nodes(ast.Name)}
    fixed |= {node.arg for node in book.all_nodes(ast.keyword)}
    fixed |= {method.name for method in _overrides(book)}
    own = sorted({method.name for _, method in _methods(book)} - fixed)
    new = {name: book.fresh("act") for name in own}
    for node in book.all_nodes(ast.Attribute):
        node.attr = new.get(node.attr, node.attr)
    _rename(book, new)
    for cls, method in _methods(book):
        if method.name == "forward":
            method.name = book.fresh("encode")
            cls.body.insert(cls.body.index(method) + 1, _statement(f"forward = {method.name}", method))


def delegate_forward(book):
    """`forward` only calls `encode`, which does its work."""
    for cls, method in _methods(book):
        if method.name == "forward" and names.parameters(method.args) == method.args.args:
            method.name = book.fresh("encode")
            given = ", ".join(argument.arg for argument in method.args.args[1:])
            caller = _statement(f"def forward(): return self.{method.name}({given})")
            caller.args = copy.deepcopy(method.args)
            cls.body.append(caller)


def respell_indices(book):
    """`xs[-1]` becomes `xs[len(xs) - 1]`, and `xs[0]` becomes `xs[at_0]`."""
    named = set()
    for node in book.nodes(ast.Subscript):
        index, holder = ast.unparse(node.slice), ast.unparse(node.value)
        if re.fullmatch(r"-\d+", index) and not _walk([node.value], ast.Call):
            node.slice = _expression(f"len({holder}) - {index[1:]}")
        elif index.isdigit():
            node.slice = _expression(f"at_{index}")
            named.add(index)
    first = next(cell for cell in book.cells if cell.body)
    first.body[:0] = [_statement(f"at_{index} = {index}") for index in sorted(named)]


def hold_conditions(book):
    """`if i % 4 == 0:` becomes `due = i % 4 == 0` and `if due:`."""
    for block in book.blocks():
        for statement in list(block):
            if isinstance(statement, ast.If) and not isinstance(statement.test, ast.Name):
                statement.test = _hold(book, block, statement, statement.test, "due")


def alias_imports(book):
    """Whatever is imported gets another name, and so `torch` is not defined."""
    plain = [node for node in book.all_nodes(ast.alias) if node.asname or "." not in node.name]
    imported = {node.asname or node.name for node in plain} - _own_names(book) - {"*"}
    new = {name: book.fresh("lib") for name in sorted(imported)}
    for node in plain:
        node.asname = new.get(node.asname or node.name, node.asname)
    _rename(book, new)


def split_statements(book):
    """`a = f(g(x), y)` becomes `t = g(x)` and `a = f(t, y)`."""
    for block in book.blocks():
        for statement in list(block):
            call = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
            plain = isinstance(call, ast.Call) and not _walk([call.func], ast.Call)
            if plain and call.args and isinstance(call.args[0], ast.Call):
                call.args[0] = _hold(book, block, statement, call.args[0], "part")


def join_assignments(book):
    """`a = x` and `b = y` become `a, b = x, y`, where `y` cannot read `a`."""
    read_by_calls = set().union(*map(names.reads, book.nodes(ast.FunctionDef | ast.Lambda)))

    def target(statement):
        single = isinstance(statement, ast.Assign) and len(statement.targets) == 1
        if single and isinstance(statement.targets[0], ast.Name | ast.Attribute):
            return names.root_name(statement.targets[0])

    for block in book.blocks():
        for one, other in list(itertools.pairwise(block)):
            if one not in block or not (target(one) and target(other)):
                continue
            if target(one) not in names.reads(other.value) | read_by_calls:
                left = ast.Tuple([*one.targets, *other.targets], ast.Store())
                right = ast.Tuple([one.value, other.value], ast.Load())
                index = block.index(one)
                block[index : index + 2] = [
                    _statement(f"{ast.unparse(left)} = {ast.unparse(right)}", one, other)
                ]


def add_zip(book):
    """A statement that has nothing to do with the rest, in every cell."""
    for cell in book.cells:
        if cell.body:
            cell.body.insert(0, _statement(f"{book.fresh('legend')} = dict(zip('ab', range(2)))"))


def add_logging(book):
    """A harmless `detach()` and `.item()` on each loss, just before its backward."""
    if "has no attribute 'backward'" in book.error:
        return
    for block in book.blocks():
        for statement in list(block):
            if found := re.match(r"(\w+)\.backward\((\)|\w+=)", ast.unparse(statement)):
                for stem, call in ("kept", "detach()"), ("noted", "sum().item()"):
                    block.insert(
                        block.index(statement), _statement(f"{book.fresh(stem)} = {found[1]}.{call}")
                    )


def split_cells(book):
    *setup, last = book.cells
    parts = ([cell] if cell.magic else [Cell([statement]) for statement in cell.body] for cell in setup)
    book.cells = [*itertools.chain.from_iterable(parts), last]


def join_cells(book):
    while len(book.cells) > 1 and not any(cell.magic for cell in book.cells[-2:]):
        last = book.cells.pop()
        book.cells[-1].body += last.body


def into_function(book):
    """The last cell becomes a function. Its names are local, but for those that other code uses."""
    *setup, last = book.cells
    others = [statement for cell in (*setup, *book.judges.values()) for statement in cell.body]
    shared = set().union(*map(names.reads, others), *map(names.binds, others), book.quoted())
    shared = shared.union(*(node.names for node in book.all_nodes(ast.Global)))
    shared &= set().union(*map(names.binds, last.body))
    function = _statement(f"def {book.fresh('main')}(): pass")
    function.body = [_statement(f"global {name}") for name in sorted(shared)] + last.body
    last.body = [function, _statement(f"{function.name}()")]


_CHOICES = [
    [add_logging],
    [hold_conditions],
    [respell_indices],
    [split_statements, join_assignments],
    [add_zip],
    [delegate_forward, rename_methods],
    [split_cells, join_cells, into_function],
    [alias_imports],
    [rename_variables],
    [reuse_names],
]
"""In the order in which they compose. Those in one list would hide or undo each other."""

REWRITES = [rewrite for choice in _CHOICES for rewrite in choice]


def chosen_for(case):
    """One rewrite from each list. The case's name decides, so that a new case changes no other's."""
    digest = hashlib.sha256(case["name"].encode()).digest()
    return [choice[byte % len(choice)] for choice, byte in zip(_CHOICES, digest, strict=False)]


def changes(rewrite, case):
    return Notebook(case, [rewrite]).case["cells"] != Notebook(case).printed()["cells"]
