"""A hand-written update computes the new weights, and never writes them into the parameter."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis import loop
from ...analysis.case import Case, editable
from ...facts.doubts import Harm
from ...facts.lineage import Lineage, Step
from ...facts.operations import Role
from ...phrases import listing
from ...rewrites.repair import Repair
from ...source import edits as change
from ...source.edits import TORCH, Edit
from ...source.unit import Stack
from ..fault import Account, Fault

_PASSES = 3


class UpdateDropped(Fault):
    code = "no-update"
    harm = Harm.MISSES_STEPS

    updates: list[Step]

    def describe(self, case: Case) -> Account:
        passes = case.training.passes if case.training else 0
        return Account(
            f"This makes a new tensor that nothing uses, so {listing(self.affected)} did not move "
            f"in {passes:,} backward passes.",
            "does not write into the parameter",
        )

    def repairs(self, case: Case) -> Iterator[Repair]:
        edits = [_in_place(case, step) for step in self.updates]
        note = "Update it with `-=` under `torch.no_grad()`."
        yield Repair(
            "Update it in place", [edit for part in edits for edit in part] if all(edits) else [], note
        )


def _in_place(case: Case, step: Step) -> list[Edit]:
    site = step.site
    if site is None or not editable(site):
        return []
    if isinstance(site.node, ast.BinOp):
        left, right = site.at(site.node.left).text, site.at(site.node.right).text
        code = f"{left} {'-' if step.op == 'sub' else '+'}= {right}"
    elif isinstance(site.node, ast.Call) and not case.is_module(site.at(site.node.func)):
        code = change.apply(
            site.unit, change.rename_method(site, f"{step.op}_"), *site.unit.extent(site.node)
        )
    else:
        return []
    return change.replace(site.statement, f"with {TORCH}.no_grad():\n    {code}" if step.tracked else code)


def detect(case: Case) -> Iterator[Fault]:
    lineage, leaves = case.lineage, loop.leaves(case).values()
    still = {leaf.key for leaf in leaves if leaf.distance == 0 and leaf.nonzero and leaf.passes >= _PASSES}
    found: dict[tuple[Stack, Step], list[Step]] = {}
    for read in case.current(Role.CUT) if still and case.once(loop.loop).passes else ():
        if read.op == "grad" and read.inputs and (leaf := lineage[read.inputs[0]]).key in still:
            for step in _new_values(lineage, leaf, read):
                found.setdefault((step.stack, leaf), []).append(step)
    lost = {
        at: steps[0] for at, steps in found.items() if steps[1:] and all(_is_lost(lineage, s) for s in steps)
    }
    if dropped := list({step.stack: step for step in lost.values()}.values()):
        affected = loop.names(case, (leaf.key or 0 for _, leaf in lost))
        yield UpdateDropped(culprit=dropped[0].stack, rests_on=dropped, affected=affected, updates=dropped)


def _new_values(lineage: Lineage, leaf: Step, gradient: Step) -> Iterator[Step]:
    """The sums of the leaf and a multiple of its gradient."""
    onward = [gradient]
    for _ in range(3):  # through `.data` and the learning rate
        onward = lineage.users(*onward)
        sums = (step for step in onward if step.op in ("sub", "add") and not step.writes)
        yield from (step for step in sums if lineage[step.inputs[0]].storage == leaf.storage)


def _is_lost(lineage: Lineage, step: Step) -> bool:
    """No operation reads it, and its line does not hand it on, as to a list."""
    statement = step.site.statement.node if step.site else None
    whole = step.site and isinstance(statement, ast.Assign | ast.Expr) and statement.value is step.site.node
    return bool(whole) and not lineage.users(step)
