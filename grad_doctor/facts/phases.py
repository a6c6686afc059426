"""Which part of a training program a step belongs to, by what its calls do and not by their names."""

from __future__ import annotations

from enum import Enum, auto
from functools import cached_property

from ..source.unit import Stack
from .lineage import Lineage, Step
from .operations import Role

_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")


class Phase(Enum):
    CONSTRUCT = auto()
    """In a constructor, or the making of a parameter or optimizer, outside any forward pass."""
    FORWARD = auto()
    """Part of a loss, or in a module's call, or in a function that works toward a loss and does not train."""
    UPDATE = auto()
    """A backward pass, an optimizer's work, or the same by hand."""
    OTHER = auto()


def _constructs(step: Step) -> bool:
    return any(site.function and site.function.name in _CONSTRUCTORS for site in step.stack)


class Phases:
    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage

    def of(self, step: Step) -> Phase:
        if step.role in (Role.BACKWARD, Role.STEP, Role.CLEAR) or step.id in self._by_hand:
            return Phase.UPDATE
        if step.modules or any(step.stack[:n] in self._forward_calls for n in range(1, len(step.stack))):
            return Phase.FORWARD
        born = step.role is Role.OPTIMIZER or (step.tracked and step.is_leaf and not step.writes)
        if born or _constructs(step):
            return Phase.CONSTRUCT
        return Phase.FORWARD if step.id in self._toward_loss and step.role is not Role.SOURCE else Phase.OTHER

    @cached_property
    def _toward_loss(self) -> set[int]:
        lineage = self._lineage
        ends = [*lineage.with_role(Role.BACKWARD), *(lineage[index] for index in lineage.failing)]
        return lineage.behind(*ends)

    @cached_property
    def _by_hand(self) -> set[int]:
        """Reads of `.grad`, and what is computed from them without a graph."""
        found: set[int] = set()
        for step in self._lineage.steps:
            derived = not found.isdisjoint(step.inputs) and (
                step.writes or not step.tracked or step.op == "data"
            )
            fed_back = not step.writes and step.id in self._toward_loss
            if step.op in ("grad", "set_grad") or (derived and not fed_back):
                found.add(step.id)
        return found

    @cached_property
    def _forward_calls(self) -> set[Stack]:
        lineage = self._lineage
        computing: set[Stack] = set()
        training: set[Stack] = set()
        for step in lineage.steps:
            if step.role in (Role.STEP, Role.OPTIMIZER) or (step.role is Role.BACKWARD and not step.wrt):
                training.add(step.stack)
            elif step.role is Role.FLOW and not (step.off and step.writes) and step.stack not in computing:
                learns = any(source.tracked is not False for source in lineage.inputs(step))
                if learns and (step.modules or step.id in self._toward_loss) and not _constructs(step):
                    computing.add(step.stack)
        return _callers(computing) - _callers(training)


def _callers(stacks: set[Stack]) -> set[Stack]:
    return {stack[:n] for stack in stacks for n in range(1, len(stack))}
