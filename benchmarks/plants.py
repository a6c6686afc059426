"""One-line faults, and the places in a notebook where each can be planted. Nothing here knows the checks."""

import ast
from dataclasses import dataclass

LOOP_CALLS = ("zero_grad", "backward", "step")


@dataclass(frozen=True)
class Plant:
    kind: str
    cells: tuple[str, ...]
    culprits: frozenset[str]
    """The lines, stripped, that count as the cause."""
    only_if_raising: bool
    """Where it does not raise, the result is another sound program."""
    detached: tuple[str, ...] = ()
    """For a plant that also alters a value: the cells with a plain `detach` there. If that changes
    nothing, the value had no graph, and the plant only gives the program other data."""


@dataclass(frozen=True)
class Line:
    """A statement that has a line to itself."""

    node: ast.stmt
    text: str
    loop: ast.AST
    """The outermost loop around it, or the function or cell that it stands in."""

    @property
    def assigned(self):
        """The one variable that it computes, if any."""
        node = self.node
        computes = isinstance(node, ast.Assign) and isinstance(node.value, ast.Call | ast.BinOp)
        return node.targets[0].id if computes and isinstance(node.targets[0], ast.Name) else None

    def calls(self, method):
        return isinstance(self.node, ast.Expr) and _callee(self.node.value) == method

    def parts(self, *callees):
        return [part for part in ast.walk(self.node) if _callee(part) in callees]

    def source(self, part):
        return self.text.encode()[part.col_offset - self.node.col_offset :][
            : part.end_col_offset - part.col_offset
        ].decode()

    def swap(self, part, new):
        """With `part` replaced by `new`, in which `{}` stands for its own text."""
        raw, shift = self.text.encode(), self.node.col_offset
        old = self.source(part)
        old = f"({old})" if "{}." in new and not isinstance(part, ast.Call | ast.Name) else old
        before, after = raw[: part.col_offset - shift].decode(), raw[part.end_col_offset - shift :].decode()
        return before + new.replace("{}", old) + after


def _callee(node):
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", None)


def _wrapping(form):
    def plant(line):
        if line.assigned or (isinstance(line.node, ast.Return) and line.node.value):
            yield [line.swap(line.node.value, form)]

    return plant


def _without_keyword(name):
    def plant(line):
        for keyword in ast.walk(line.node):
            if isinstance(keyword, ast.keyword) and keyword.arg == name:
                yield [line.swap(keyword.value, "False")]

    return plant


def _without_call(*methods):
    def plant(line):
        for call in line.parts(*methods):
            if isinstance(call.func, ast.Attribute) and not call.args:
                yield [line.swap(call, f"({line.source(call.func.value)})")]

    return plant


def _removing(method):
    def plant(line):
        if line.calls(method):
            yield ["pass"]

    return plant


def under_no_grad(line):
    if line.assigned:
        yield [f"with torch.no_grad(): {line.text}"]


def switched_off(line):
    if line.assigned and isinstance(line.loop, ast.Module):
        yield [line.text, "torch.set_grad_enabled(False)"]


def written_in_place(line):
    if line.assigned:
        yield [line.text, f"{line.assigned} += 0"]


def frozen(line):
    if line.assigned:
        yield [line.text, f"{line.assigned}.requires_grad_(False)"]


def backward_twice(line):
    if line.calls("backward"):
        yield [line.text, f"{line.text}  # again"]


def cleared_before_step(line):
    if line.calls("step") and isinstance(line.node.value.func, ast.Attribute) and not line.node.value.args:
        yield [f"{line.source(line.node.value.func.value)}.zero_grad()  # too late", line.text]


def uncalled(line):
    if any(map(line.calls, LOOP_CALLS)):
        yield [line.source(line.node.value.func)]


def unreduced(line):
    for call in line.parts("mse_loss", "cross_entropy", "binary_cross_entropy_with_logits", "l1_loss"):
        if not call.keywords:
            yield [line.swap(call.args[-1], "{}, reduction='none'")]


def softmax_first(line):
    for call in line.parts("cross_entropy"):
        yield [line.swap(call.args[0], "{}.softmax(1)")]


SILENT_TOO = {
    "detach": _wrapping("{}.detach()"),
    "data": _wrapping("{}.data"),
    "through NumPy": _wrapping("torch.from_numpy({}.detach().numpy().copy())"),
    "wrapped anew": _wrapping("torch.tensor({}.tolist(), requires_grad=True)"),
    "rounded": _wrapping("{}.round(decimals=3)"),
    "under no_grad": under_no_grad,
    "gradients switched off": switched_off,
    "no create_graph": _without_keyword("create_graph"),
    "no zero_grad": _removing("zero_grad"),
    "no backward": _removing("backward"),
    "no step": _removing("step"),
    "not called": uncalled,
    "cleared before the step": cleared_before_step,
    "softmax before the loss": softmax_first,
}
ALTER_VALUES = ("wrapped anew", "rounded")
ONLY_IF_RAISING = {
    "written in place": written_in_place,
    "frozen": frozen,
    "backward twice": backward_twice,
    "no requires_grad": _without_keyword("requires_grad"),
    "no retain_graph": _without_keyword("retain_graph"),
    "no detach": _without_call("detach"),
    "not reduced": unreduced,
}


def _lines(node, texts, loop):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and child.lineno == child.end_lineno:
            text = texts[child.lineno - 1]
            before, after = text.encode()[: child.col_offset], text.encode()[child.end_col_offset :]
            if not (before.strip() or after.partition(b"#")[0].strip() or hasattr(child, "body")):
                yield Line(child, text.strip(), loop)
        opens = isinstance(child, ast.For | ast.While) and not isinstance(loop, ast.For | ast.While)
        yield from _lines(child, texts, child if opens or isinstance(child, ast.FunctionDef) else loop)


def _culprits(kind, line, new, lines):
    """A line that is gone cannot be blamed, so the other calls of its training loop stand for it."""
    if new == ["pass"]:
        loop = (other for other in lines if other.loop is line.loop and other is not line)
        return {other.text for other in loop if other.parts(*LOOP_CALLS, "update")}
    return set(new) if kind == "backward twice" else set(new) - {line.text}


def _replaced(cells, number, line, new):
    texts, row, indent = cells[number].split("\n"), line.node.lineno - 1, " " * line.node.col_offset
    changed = "\n".join([*texts[:row], *(indent + text for text in new), *texts[row + 1 :]])
    return (*cells[:number], changed, *cells[number + 1 :])


def plants(cells):
    for number, cell in enumerate(cells):
        try:
            tree = ast.parse(cell)
        except SyntaxError:  # a cell with magics
            continue
        lines = list(_lines(tree, cell.split("\n"), tree))
        for kind, plant in (SILENT_TOO | ONLY_IF_RAISING).items():
            for line, new in ((one, new) for one in lines for new in plant(one)):
                twin = next(SILENT_TOO["detach"](line)) if kind in ALTER_VALUES else None
                if culprits := frozenset(_culprits(kind, line, new, lines)):
                    detached = _replaced(cells, number, line, twin) if twin else ()
                    planted = _replaced(cells, number, line, new)
                    yield Plant(kind, planted, culprits, kind in ONLY_IF_RAISING, detached)
