"""How new code at another place must write a variable or an object."""

from __future__ import annotations

import ast

from ..analysis import variables
from ..analysis.case import Case
from ..facts.entity import Entity
from ..source import names
from ..source.unit import Site


def in_cell(case: Case, site: Site) -> list[str]:
    """Global expressions that can be assigned in place of this one: one for each object that has it."""
    picked = isinstance(site.node, ast.Subscript) and not isinstance(site.node.slice, ast.Constant)
    if picked and (items := [entity.name for entity in held(case, site)]):
        return items
    if site.unit.is_main and not any(variables.scope(site.at(node)) for node in ast.walk(site.node)):
        return [site.text]
    owner = variables.base(site)
    return [_on(name, site) for name in object_in_cell(case, owner)] if owner and _is_fixed(site) else []


def held(case: Case, site: Site) -> list[Entity]:
    """What it stands for now, of the objects that a cell can name."""
    return [e for e in case.entities.values() if e.is_global and variables.stands_for(case, site, e)]


def object_in_cell(case: Case, site: Site) -> list[str]:
    """The same for an object that is only to be changed, so that any name for it will do."""
    keys = variables.objects(case, site)
    return in_cell(case, site) or [e.name for e in case.entities.values() if e.key in keys and e.is_global]


def beside(case: Case, site: Site, place: Site, *, assigned: bool) -> list[str]:
    """For code at `place`. In a function, by the name that the function itself has for the object."""
    if site.function is place.function:
        return [site.text]
    owner = variables.base(site) if assigned and _is_fixed(site) else None if assigned else site
    if place.function and owner and (name := _local_name(case, owner, place.at(place.function))):
        return [_on(name, site) if assigned else name]
    hidden = names.locals_of(place.function) if place.function else set()
    found = (in_cell if assigned else object_in_cell)(case, site) if place.unit.is_main else []
    return [] if hidden.intersection(map(root, found)) else found


def _local_name(case: Case, owner: Site, function: Site) -> str:
    """An expression of that function that has stood for all these objects, and for no other."""
    keys = variables.objects(case, owner)
    parts = map(function.at, names.walk_scope(ast.Module(getattr(function.node, "body", []), [])))
    known = (part for part in parts if keys and variables.objects(case, part) == keys)
    if name := next((part.text for part in known if names.root_name(part.node)), ""):
        return name
    outer = variables.base(owner) if _is_fixed(owner) else None
    return _on(name, owner) if outer and (name := _local_name(case, outer, function)) else ""


def _is_fixed(site: Site) -> bool:
    """Whether no local variable picks the item."""
    index = ast.walk(site.node.slice) if isinstance(site.node, ast.Subscript) else ()
    return not any(variables.scope(site.at(node)) for node in index)


def _on(owner: str, site: Site) -> str:
    """The attribute or item, of another expression."""
    node = site.node
    return (
        f"{owner}[{site.at(node.slice).text}]"
        if isinstance(node, ast.Subscript)
        else f"{owner}.{names.last_name(node)}"
    )


def survives(case: Case, expression: str) -> bool:
    """Whether a global expression still means the same object once the last cell runs again."""
    body = case.evidence.runs[-1].unit.tree.body
    name = root(expression)
    return name in names.inputs(body) or not any(name in names.binds(node) for node in body)


def root(expression: str) -> str:
    """`a` for `a.b[0]`."""
    return expression.partition(".")[0].partition("[")[0]
