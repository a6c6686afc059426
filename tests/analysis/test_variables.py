import ast

import pytest
from unrun import inferred

from grad_doctor.analysis import variables
from grad_doctor.rewrites import spelling
from grad_doctor.source.unit import Site

CLASSES = """
class Box:
    def put(self, value):
        self.item = value
class Jar:
    def fill(this, value):
        this.item = value
box, jar = Box(), Jar()
box.put(x)
jar.fill(x)
"""


def places(case, text):
    """Each expression that is written so, from the top."""
    unit = case.evidence.runs[-1].unit
    found = (Site(unit, node) for node in ast.walk(unit.tree) if isinstance(node, ast.expr))
    return sorted((site for site in found if site.text == text), key=lambda site: unit.extent(site.node))


@pytest.mark.parametrize(
    ("source", "first", "last", "same"),
    [
        (CLASSES + "box.item", "self.item", "box.item", True),
        (CLASSES + "other = box\nother.item", "self.item", "other.item", True),
        (CLASSES + "jar.item", "self.item", "jar.item", False),
        (CLASSES + "box.spare", "self.item", "box.spare", False),
        (CLASSES.replace("this", "self"), "self.item", "self.item", False),
        ("def f():\n    return w\nf(); w", "w", "w", True),
        ("def f(w):\n    return w\nf(x); w", "w", "w", False),
        ("def f():\n    global w\n    w = x\nf(); w", "w", "w", True),
        ("def f():\n    h = x\n    def g():\n        nonlocal h\n        h = w\nf()", "h", "h", True),
        ("def f():\n    h = x\n    def g():\n        h = w\nf()", "h", "h", False),
        ("def f(d):\n    d['a'] = x\nlog = {}; f(log); log['a']", "d['a']", "log['a']", True),
        ("def f(d):\n    d['a'] = x\nlog = {}; f(log); log['b']", "d['a']", "log['b']", False),
        ("hs = [w, x]; hs[-1]; hs[len(hs) - 1]", "hs[-1]", "hs[len(hs) - 1]", True),
        ("from types import SimpleNamespace as N\nn = N(a=x); m = n; n.a; m.a", "n.a", "m.a", True),
        ("unknown.a = x; unknown.a", "unknown.a", "unknown.a", True),
    ],
)
def test_whether_two_expressions_are_one_variable(source, first, last, same):
    case = inferred(source)
    one, other = places(case, first)[0], places(case, last)[-1]
    assert one != other
    assert variables.same(case, one, other) == variables.same(case, other, one) == same


def test_a_computed_index_may_be_any_item_of_its_own_container_only():
    case = inferred("d, e = {'a': w}, {'a': w}; d[input()]; d['a']; e['a']")
    [picked], own, foreign = places(case, "d[input()]"), places(case, "d['a']"), places(case, "e['a']")
    assert not variables.same(case, picked, *own)
    assert variables.may_be(case, picked, *own)
    assert not variables.may_be(case, picked, *foreign)


def test_each_instance_of_a_dataclass_has_a_default_list_of_its_own():
    case = inferred("""
        from dataclasses import dataclass, field
        @dataclass
        class Log:
            rows: list = field(default_factory=list)
        a, b = Log(), Log()
        rows = a.rows
        rows[0]; a.rows[0]; b.rows[0]
    """)
    [item] = places(case, "rows[0]")
    assert variables.is_item(case, item, *places(case, "a.rows"))
    assert not variables.is_item(case, item, *places(case, "b.rows"))


@pytest.mark.parametrize(
    ("body", "spelt"),
    [
        ("held.put(x)", ["held.item"]),
        ("pair = [held]; pair[0].put(x)", ["pair[0].item"]),
        ("pass", ["held.item"]),
        ("held = jar; held.fill(x)", []),
    ],
)
def test_a_field_is_written_by_the_name_that_the_function_has_for_its_object(body, spelt):
    case = inferred(f"{CLASSES}def run(held):\n    {body}\n    ...\nrun(box)")
    assert spelling.beside(case, *places(case, "self.item"), *places(case, "..."), assigned=True) == spelt


@pytest.mark.parametrize(
    ("parameters", "given", "body", "spelt"),
    [
        ("other", "jar", "pass", "box.item"),
        ("box", "box", "pass", "box.item"),
        ("held, box", "box, jar", "pass", "held.item"),
        ("held: Box", "box", "box = 0", "held.item"),
        ("held", "box", "held = box = 0", ""),
        ("box", "jar", "pass", ""),
    ],
)
def test_a_global_that_a_local_hides_is_written_by_another_name_or_not_at_all(parameters, given, body, spelt):
    case = inferred(f"{CLASSES}def run({parameters}):\n    {body}\n    ...\nrun({given})", live=True)
    assert spelling.at(case, "box.item", *places(case, "...")) == spelt
