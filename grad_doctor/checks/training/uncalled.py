"""A method of the loop is named and not called. This one is syntax: nothing ran that could be watched."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis.case import Case, editable
from ...facts.doubts import Harm
from ...phrases import quote
from ...rewrites.repair import Repair
from ...source import edits as change
from ...source import names
from ...source.unit import Site, Stack
from ..fault import Account, Fault


class Uncalled(Fault):
    code = "no-update"
    harm = Harm.WASTES_PASSES

    outcome: str

    def describe(self, case: Case) -> Account:
        return Account(f"{quote(self.culprit[-1])} has no parentheses, so {self.outcome}.", "not called")

    def repairs(self, case: Case) -> Iterator[Repair]:
        site = self.culprit[-1]
        named = set(map(names.last_name, ast.walk(site.function or site.top.node)))
        apart = names.last_name(site.node) == "step" and "backward" not in named
        assumes = "Right if this `step` needs no closure." if apart else ""
        yield Repair("Call it", change.surround(site, "", "()"), assumes=assumes)


class UncalledClear(Uncalled):
    code = "stale-gradient"
    harm = Harm.MISLEADS


def detect(case: Case) -> Iterator[Fault]:
    """Whatever came of it. The checks that measured the outcome tell it, and come first."""
    for method, kind in (("backward", Uncalled), ("step", Uncalled), ("zero_grad", UncalledClear)):
        if case.training and case.traced and (stack := anywhere(case, method)):
            yield kind(culprit=stack, outcome="this line does nothing")


def anywhere(case: Case, method: str) -> Stack:
    """In the cell, or in a function that it ran. A cell's last statement is there to be shown."""
    found = (find(stack, method) for stack in case.once(_scopes) if find(stack[-1:], method))
    shown = case.evidence.runs[-1].unit.tree.body[-1:]
    return next((stack for stack in found if stack[-1].statement.node not in shown), ())


def _scopes(case: Case) -> list[Stack]:
    unit = case.evidence.runs[-1].unit
    places = dict.fromkeys(step.stack for step in case.lineage.steps if case.is_current(step))
    called = {
        site.function: stack[: n + 1] for stack in places for n, site in enumerate(stack) if site.function
    }
    plain = (node for node in unit.tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef))
    return [*((Site(unit, node),) for node in plain), *called.values()]


def find(near: Stack, method: str) -> Stack:
    """A statement such as `optimizer.step`, in the code that a stack leads through."""
    for depth, site in reversed([*enumerate(near)]):
        for node in ast.walk(site.function or site.top.node) if editable(site) else ():
            if (
                isinstance(node, ast.Expr)
                and isinstance(node.value, ast.Attribute)
                and node.value.attr == method
            ):
                return (*near[:depth], Site(site.unit, node.value))
    return ()
