"""One forward pass feeds two different backward passes."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from ...analysis import breaks, reuse
from ...analysis.case import Case, editable
from ...analysis.reuse import Reuse
from ...facts.lineage import Mention, Step, Trait
from ...facts.operations import Role
from ...rewrites import detach, recompute
from ...rewrites.repair import Repair
from ...source import edits as change
from ...source.unit import Site
from ..fault import Account, Shortcut
from .reused import NOT_RETAIN, Reused


class OtherNetwork(Reused):
    """One of the losses does not train what made the shared value."""

    reads: Sequence[Mention]

    def describe(self, case: Case) -> Account:
        name = self.reads[0].site.text
        summary = f"Two losses run backward through `{name}`, though only one of them trains what made it."
        warning = "Not `retain_graph=True`: it would send this loss's gradients into the other network."
        return self.account(summary, "should be detached here", shortcut=Shortcut(warning, NOT_RETAIN.code))

    def repairs(self, case: Case) -> Iterator[Repair]:
        spoilt = [step.stack for step in self.reuse.shared] + [read.stack for read in self.reads]
        yield Repair("Detach it for the loss that does not train it", detach.at(self.reads), recompute=spoilt)


class DerivativeInLoss(Reused):
    """The first pass computes a derivative that is part of the second's loss."""

    def describe(self, case: Case) -> Account:
        summary = "This derivative goes into the loss, but has no graph and frees the loss's own."
        warning = "Not `retain_graph=True`: the error would go, and this derivative would train nothing."
        return self.account(summary, "lacks `create_graph=True`", shortcut=Shortcut(warning, NOT_RETAIN.code))

    def repairs(self, case: Case) -> Iterator[Repair]:
        site, spoilt = self.culprit[-1], [step.stack for step in (*self.reuse.shared, self.reuse.first)]
        edits = change.drop_keyword(site, "retain_graph") + change.set_keyword(site, "create_graph", "True")
        assumes = "Gradients should flow through this derivative."
        yield Repair("Pass `create_graph=True`", edits, assumes=assumes, recompute=spoilt)


class SharedForward(Reused):
    def describe(self, case: Case) -> Account:
        value, stepped = self.reuse.frontier[0], reuse.stepped(case, self.reuse)
        name = case.called(value, "one value")
        summary = f"Two backward passes run through {name}, and the first frees its graph."
        label = "computed only once" if self.culprit == value.stack else "frees the graph"
        return self.account(summary, label, [(value.stack, "used by both")], NOT_RETAIN if stepped else None)

    def repairs(self, case: Case) -> list[Repair]:
        found, site = self.reuse, self.reuse.first.site
        if reuse.stepped(case, found):
            steps = [*reuse.operations_behind(case, *found.frontier), *found.own]
            return [recompute.before(case, steps, found.first, found.second)]
        title, assumes = "Keep the graph for the second pass", "The gradients of both passes should add up."
        note = "For two losses, one backward on their sum does the same for less."
        repairs = [Repair(title, note=note)]
        if site and editable(site):
            edits = change.set_keyword(site, "retain_graph", "True")
            repairs = [Repair(title, edits, note, assumes, recompute=[step.stack for step in found.shared])]
        if found.spans_cells:
            repairs.insert(found.first.inputs != found.second.inputs, recompute.inside_loop(case, found))
        elif again := _repeated_call(case, found):
            assumes = "The step should apply this loss's gradients once, not twice."
            repairs.insert(0, Repair("Run backward once", change.remove(again), assumes=assumes))
        return repairs


def _repeated_call(case: Case, found: Reuse) -> Site | None:
    """The second of two statements in one block that send the same loss backward before a step."""
    first, second = found.first.site, found.second.site
    if not (first and second and editable(second)) or first == second or not case.current(Role.STEP):
        return None
    alike = ast.dump(first.statement.node) == ast.dump(second.statement.node)
    plain = isinstance(second.statement.node, ast.Expr) and first.statement.node in second.statement.siblings
    between = case.lineage.steps[found.first.id + 1 : found.second.id]
    adjacent = all(step.site and step.site.statement == second.statement for step in between)
    unchanged = adjacent or found.first.inputs == found.second.inputs
    return second.statement if alike and plain and unchanged else None


def _feeds_loss(case: Case, found: Reuse) -> bool:
    first, lineage = found.first, case.lineage
    behind = lineage.ancestors(found.second)
    results = [step for step in behind if step.op == "grad_of" and step.stack == first.stack]
    used = any(user.role is Role.FLOW and user in behind for step in results for user in lineage.users(step))
    return (used or _feeds_later_loss(case, first)) and editable(first.site) and not first.has(Trait.CREATES)


def _feeds_later_loss(case: Case, first: Step) -> bool:
    """Whether it is a derivative by an input, which the source takes uncut to a loss that was to follow."""
    source = Case(case.evidence, case.evidence.inferred)
    if any(case.lineage[index].has(Trait.PARAMETER) for index in first.wrt):
        return False
    roots = (root for s in source.current(Role.BACKWARD) if not s.has(Trait.RETURNS) for root in s.inputs)
    found = (
        item for root in roots for item in breaks.search(source, source.lineage[root], through_graph=True)
    )
    return any(item.step.stack == first.stack and item.route == breaks.DIRECT for item in found)


def detect(case: Case) -> Iterator[Reused]:
    for found in reuse.by(case, reuse.Route.FORK):
        for backward in (found.first, found.second):
            apart = reuse.idle(case, found.frontier, backward) == found.frontier
            if apart and (reads := reuse.idle_reads(case, found, backward)):
                yield OtherNetwork.of(case, found, reads[0].stack, reads=reads)
                return
        if _feeds_loss(case, found):
            yield DerivativeInLoss.of(case, found, found.first.stack)
        else:
            repeated = not found.own and reuse.stepped(case, found)
            yield SharedForward.of(case, found, (found.frontier[0] if repeated else found.first).stack)
