"""`deepcopy` meets a tensor that has a graph."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from ...analysis.case import Case, editable
from ...analysis.errors import raised
from ...facts.doubts import Doubt
from ...facts.namespace import Named
from ...facts.symptoms import Detail
from ...phrases import listing, sentence
from ...rewrites.repair import Repair
from ...source import edits as change
from ...source import names
from ...source.unit import Site
from ..fault import Account, Fault


class CopiedGraph(Fault):
    code = "needs-detach"
    tensor: Site | None = None
    """The argument, where it is the tensor itself."""
    inside: Sequence[Named] = ()

    def describe(self, case: Case) -> Account:
        held = [self.tensor.text] if self.tensor else [named.name for named in self.inside]
        summary = sentence(f"{listing(held, 'a tensor in it')} has a graph, which `deepcopy` cannot copy.")
        return Account(summary, "copies it" if self.culprit == case.stack else "keeps a tensor with a graph")

    def repairs(self, case: Case) -> Iterator[Repair]:
        site = case.stack[-1]
        if self.tensor:
            yield Repair(
                "Copy the values", change.keep_only(site, self.tensor.node, after=".detach().clone()")
            )
            return
        lines = [f"{named.name} = {named.name}.detach()" for named in self.inside if named.is_global][:8]
        edits = change.insert_before(site, "\n".join(lines)) if lines and site.unit.is_main else []
        assumes = "Right if that value is only kept for inspection, or is computed anew in each pass."
        yield Repair("Detach it before the copy", edits, assumes=assumes)


def detect(case: Case) -> Iterator[CopiedGraph]:
    if (failure := raised(case, Detail.DEEPCOPY)) is None:
        return
    site = failure.stack[-1]
    copied = site.at(names.argument(site.node, 0) or site.node)
    if copied.text in failure.variables and editable(site):
        yield CopiedGraph(culprit=failure.stack, rests_on=[failure], tensor=copied)
        return
    computed = [named for named in case.namespace.tensors.values() if not named.facts.is_leaf]
    inside = [named for named in computed if named.name.startswith((f"{copied.text}.", f"{copied.text}["))]
    inside = inside or [named for named in computed if named.owner]
    attributes = {named.name.rpartition(".")[2].partition("[")[0] for named in inside}
    stores = [
        mention.stack
        for mentions in case.lineage.mentions.values()
        for mention in mentions
        if mention.binds
        and isinstance(mention.site.node, ast.Attribute)
        and mention.site.node.attr in attributes
    ]
    doubts = [Doubt.ONE_OF_SEVERAL] if stores else []
    yield CopiedGraph(culprit=[failure.stack, *stores][-1], rests_on=[failure], doubts=doubts, inside=inside)
