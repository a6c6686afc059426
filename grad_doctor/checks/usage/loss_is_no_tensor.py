"""`backward` is called on None, on a tuple, or on a number that never was a tensor."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis import function_class
from ...analysis.assignments import value_of
from ...analysis.case import Case, editable
from ...analysis.errors import raised
from ...facts.doubts import Doubt
from ...facts.failure import Failure
from ...facts.symptoms import Detail
from ...phrases import quote, sentence
from ...rewrites import reduction
from ...rewrites.repair import Repair
from ...source import edits as change
from ...source import names
from ...source.unit import Function, Site
from ..fault import Account, Fault

_HANDED_ON = 4


class NoTensor(Fault):
    code = "graph-cut"
    failure: Failure

    def describe(self, case: Case) -> Account:
        name, kind = quote(reduction.root_expression(case), "the loss"), self.failure.said.kind
        kind = "None" if kind == "NoneType" else f"of type `{kind}`"
        return Account(sentence(f"{name} is {kind}, and only a tensor has a `backward`."), "gives no tensor")

    def repairs(self, case: Case) -> Iterator[Repair]:
        note = "A sum that starts at 0 stays a number if its loop never runs, and so does a skipped branch."
        yield Repair("Compute the loss from tensors on every path", note=note)


class SeveralValues(NoTensor):
    code = "non-scalar-loss"

    def repairs(self, case: Case) -> Iterator[Repair]:
        root, variables = reduction.root_expression(case), self.failure.variables
        items = [text for text in variables if root and text.startswith(f"{root.text}[")]
        losses = [text for text in items if variables[text].requires_grad and variables[text].numel == 1]
        if root and len(losses) > 1 and losses == items:
            whole = ".values()" if self.failure.said.kind == "dict" else ""
            edits = change.surround(root, "sum(", f"{whole})")
            yield Repair(
                "Add them up", edits, assumes="Right if each is a term of the loss, with a weight of 1."
            )
        if root and losses:
            yield Repair(
                f"Take `{losses[0]}`", change.replace(root, losses[0]), assumes="Right if that is the loss."
            )
        else:
            yield Repair("Take the loss out of it", note="Unpack it, and call `backward` on the loss alone.")


class NoReturn(NoTensor):
    function: Function
    call: Site

    def describe(self, case: Case) -> Account:
        name = quote(reduction.root_expression(case), "the loss")
        summary = f"`{self.function.name}` ends without a `return`, so {name} is None."
        return Account(summary, "is not returned", [((self.call,), "gets None")])

    def repairs(self, case: Case) -> Iterator[Repair]:
        last, edits = self.culprit[-1], []
        if isinstance(last.node, ast.Expr):
            edits = change.surround(last, "return ", "")
        elif isinstance(last.node, ast.Assign | ast.AugAssign) and len(bound := names.binds(last.node)) == 1:
            edits = change.insert_after(last, f"return {bound.pop()}")
        again = [(*case.stack[:-1], self.call)] if edits else []
        yield Repair(
            "Return the loss", edits, assumes="Right if its last value is the loss.", recompute=again
        )


def _callee(case: Case, value: Site) -> Site | None:
    call = case.call(value)
    definition = call.definition if call else None
    if (
        call
        and definition is None
        and call.name == "__call__"
        and (cls := function_class.find(case, call.cls))
    ):
        definition = cls.site.at(forward) if (forward := cls.method("forward")) else None
    return definition if editable(definition) else None


def _last_callee(case: Case, value: Site) -> Site | None:
    """The function whose result this is, past those that end by handing on another's."""
    found = _callee(case, value)
    for _ in range(_HANDED_ON):
        match found and found.node:
            case ast.FunctionDef(body=[*_, ast.Return(ast.Call() as call)]) if found:
                found = _callee(case, found.at(call))
    return found


def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in names.walk_scope(statement))


def detect(case: Case) -> Iterator[NoTensor]:
    if (failure := raised(case, Detail.NUMBER_ROOT, Detail.SEVERAL_ROOTS, Detail.NONE_ROOT)) is None:
        return
    root, detail = reduction.root_expression(case), failure.said.detail
    value = value_of(case, root) if root else None
    definition = _last_callee(case, value) if value and detail is Detail.NONE_ROOT else None
    function = definition.node if definition else None
    if value and definition and isinstance(function, Function) and not _returns(function.body[-1]):
        last = definition.at(function.body[-1])
        yield NoReturn(culprit=(last,), failure=failure, function=function, call=value)
        return
    kind = SeveralValues if detail is Detail.SEVERAL_ROOTS else NoTensor
    yield kind(culprit=(value,) if value else failure.stack, doubts=[Doubt.UNSEEN_CODE], failure=failure)
