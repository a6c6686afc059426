"""A loss goes backward, and the optimizer that steps next is not one for the parameters that it trains."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis import loop, ownership
from ...analysis.case import Case
from ...analysis.loop import Update
from ...facts.doubts import Doubt, Harm
from ...facts.entity import Entity, Kind
from ...facts.namespace import Optimizer
from ...facts.timeline import Act, Event
from ...phrases import listing
from ...rewrites import holdings, loop_order
from ...rewrites.repair import Repair
from ...source import edits as change
from ..fault import Account, Fault


class WrongOptimizer(Fault):
    code = "optimizer-mismatch"
    harm = Harm.WASTES_PASSES

    backward: Event
    step: Event
    optimizer: Optimizer
    fed: list[Entity]
    right: Optimizer | None

    def describe(self, case: Case) -> Account:
        name = listing([ownership.name(case, self.optimizer)], "this optimizer")
        return Account(
            f"This loss gives gradients to {listing(self.affected)}, but {name} steps, which holds "
            "none of them.",
            "the wrong optimizer" if self.culprit == self.step.stack else "holds other parameters",
            [(self.backward.stack, "computes the gradients"), (self.step.stack, "steps here")],
        )

    def repairs(self, case: Case) -> Iterator[Repair]:
        assumes = "Each optimizer needs the parameters that its loss trains."
        if self.right is None:
            repair, module = Repair("Give it those parameters", assumes=assumes), ownership.common(self.fed)
            yield holdings.give(case, repair, self.optimizer, module) if module else repair
            return
        site = loop_order.optimizer_in(case, self.step) if self.culprit == self.step.stack else None
        known, wanted = (case.entities.get(item.key) for item in (self.optimizer, self.right))
        text = holdings.spelt(case, site, known, wanted) if site else ""
        yield Repair(
            "Step the optimizer that holds them",
            change.replace(site, text) if site and text else [],
            assumes=assumes,
        )


def detect(case: Case) -> list[WrongOptimizer]:
    return case.once(_find)


def _find(case: Case) -> list[WrongOptimizer]:
    if loop.counted(case, Act.ASSIGN):
        return []
    following: dict[object, dict[int, list[Update]]] = {}
    for update in case.once(loop.loop).updates:
        if update.passes:
            last = update.passes[-1].event
            following.setdefault(last.stack, {}).setdefault(last.round, []).append(update)
    for rounds in following.values():
        *_, group = rounds.values()
        step, backward = group[0].event, group[0].passes[-1].event
        if len(rounds) < 2 or (stepping := loop.stepping(case, step)) is None:
            continue
        astray = all(
            u.held.isdisjoint(u.reached) and not u.passes[-1].used for part in rounds.values() for u in part
        )
        fed = _astray(case, group[0], len(following) > 1) if astray else _passed_over(case, group)
        doubts = [] if fed else [Doubt.ONE_OF_SEVERAL]
        if fed := fed or _left_waiting(case, group):
            right = ownership.holder(case, (entity.key for entity in fed))
            made = ownership.creation(case, step.subject)
            clears = [e for e in loop.counted(case, Act.CLEAR) if e.subject == step.subject]
            meant = any(e.stack[:-1] == step.stack[:-1] and e.site and e.site.function for e in clears)
            fault = WrongOptimizer(
                culprit=made if made and (right is None or (meant and right.steps)) else step.stack,
                rests_on=[backward, step],
                doubts=doubts,
                affected=[entity.name for entity in fed],
                backward=backward,
                step=step,
                optimizer=stepping.optimizer,
                fed=fed,
                right=right,
            )
            return [fault]
    return []


def _astray(case: Case, update: Update, several: bool) -> list[Entity]:
    """The parameters that the pass fed. With one loss and no other optimizer, the fault is a stale one."""
    stepping = loop.stepping(case, update.event)
    if stepping is None or not (several or ownership.holder(case, update.reached)):
        return []
    if update.held.isdisjoint(loop.leaves(case)) and ownership.in_use(case, stepping.optimizer):
        return []
    found = (case.entities.get(key) for key in loop.leaves(case) if key in update.reached)
    return [entity for entity in found if entity and entity.kind is Kind.PARAMETER]


def _left_waiting(case: Case, group: list[Update]) -> list[Entity]:
    """What the pass fed for an optimizer that never steps, where another steps again with no clearing."""
    update, updates = group[0], case.once(loop.loop).updates
    elsewhere = (u for u in updates if u.event.stack != update.event.stack)
    if not (update.stale and any(u.event.subject == update.event.subject for u in elsewhere)):
        return []
    unheld = update.reached.difference(*(u.held for u in updates))
    idle = ownership.holder(case, unheld)
    if idle is None or not any(event.subject == idle.key for event in loop.counted(case, Act.CLEAR)):
        return []
    return [entity for key, entity in case.entities.items() if key in unheld & idle.keys]


def _passed_over(case: Case, group: list[Update]) -> list[Entity]:
    """An untrained network that a pass reaches, where the step's parameters have an optimizer already."""
    update, key = group[0], group[0].event.subject
    twins = [u for u in case.once(loop.loop).updates if u.event.subject != key and u.held == update.held]
    if not any(u.event.round > update.event.round - 3 for u in twins):
        return []
    orphans = [
        e
        for e in case.once(ownership.orphans)
        if e.key in update.reached and not any(e.key in u.reached for u in twins)
    ]
    return [entity for entity in orphans if entity.key in case.once(ownership.untrained)]
