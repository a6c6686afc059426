"""The fix for an overwritten tensor computes the same numbers, whoever else sees the write."""

import pytest
import torch

BODIES = [
    "h = w.exp(); h *= 2; return h",
    "h = w.exp(); same = h; h *= 2; return same + h",
    "h = w.exp(); row = h[0]; h *= 2; return row",
    "h = w.exp(); parts = {'h': h}; h *= 2; return parts['h']",
    "h = w.exp(); parts = {'h': h}; parts['h'] *= 2; return h",
    "h = w.exp(); parts = [h]; parts[0] *= 2; return h",
    "h = w.exp(); out = h.mul_(2); return out + h",
    "h = w.exp(); h.T.mul_(2); return h",
    "h = w.exp(); h[0].mul_(2); return h",
    "h = w.exp(); h.mul_(2).add_(1); return h",
    "h = w.exp(); double(h); return h",
    "h = w.exp(); return double(h) + h",
    "h = w.exp(); get = lambda: h; double(h); return get()",
    "h = w.exp(); get = lambda: h; h *= 2; return get()",
    "h = w.exp(); get = lambda kept=h: kept; h *= 2; return get()",
    "h = w.exp(); get = lambda h=h: h; double(h); return get()",
    "h = w.exp(); get = (lambda t: lambda: t)(h); h *= 2; return get()",
    "h = w.exp(); get = functools.partial(lambda t: t + 1, h); h *= 2; return get()",
    "h = w.exp(); get = h.clone; h *= 2; return get()",
    "h = w.exp(); rows = (h[i] + 1 for i in range(2)); double(h); return sum(rows)",
    "h = w.exp()\n    def rows(t): yield t + 1\n    later = rows(h)\n    h *= 2\n    return sum(later)",
    "h = w.exp()\n    def read(): return h + 1\n    double(h)\n    return read()",
    "h = w.exp()\n    def read(t=h): return t + 1\n    h *= 2\n    return read()",
    "h = w + 1; out = h.sin(); double(h); return out + h",
    "h = w + 1; out = torch.sin(h); flat = h.view(-1); flat[0] = 0; return out + h",
    "hs = [w.exp(), w.tanh()]\n    for h in hs: h *= 2\n    return torch.cat(hs)",
    "box = Box(); box.h = h = w.exp(); box.h *= 2; return h",
    "box = Box(); box.h = w.exp(); h = box.h; h *= 2; return box.h",
    "a, b = Box(), Box(); a.h = b.h = w.exp(); a.h *= 2; return b.h",
    "h = w.exp() - 2; out = h.sin(); nn.ReLU(inplace=True)(h); return out + h",
    "h = w.exp() - 2; out = h.sin(); r = nn.ReLU(inplace=True)(h); return out + r + h",
    "h = w.exp() - 2; out = h.sin(); r = torch.nn.functional.relu(h, inplace=True); return out + r + h",
    "h = w.exp(); q = collections.deque(); q.append(h); h *= 2; return q.pop() + 1",
    "h = w.exp(); b = Box(); setattr(b, 'v', h); h *= 2; return getattr(b, 'v') + 1",
    "h = w.exp(); d = dict(v=h); h *= 2; return sum(d.values())",
    "h = w.exp(); d = {}; d.setdefault('v', h); h *= 2; return d.get('v') + 1",
    "h = w.exp(); k = {'input': h}; h *= 2; return torch.sin(**k)",
    "h = w.exp(); g = nn.Dropout().eval()(h); h *= 2; return g + 1",
    "h = w.exp(); g = h if h.sum() > 0 else w; h *= 2; return g + 1",
    "h = w.exp(); dist = torch.distributions.Normal(h, 1.0); h *= 2; return dist.log_prob(w)",
    "h = w.exp(); row = h[0]; h *= 2; return row + h",
    "h = w.exp(); g = h.double(); h *= 2; return g + 1",
    "h = w.exp(); m = map(torch.neg, [h]); h *= 2; return next(m)",
    "h = w.exp(); g = +h; h += 1; return g * 3",
    "h = w.exp(); g = h.conj(); h += 1; return g * 3",
    "h = w.exp(); g = h.as_strided((2,), (1,)); h += 1; return g * 3",
    "h = w.exp(); g = torch.atleast_2d(h); h += 1; return g * 3",
    "h = w.exp(); g = torch.broadcast_tensors(w, h)[1]; h += 1; return g * 3",
    "h = w.exp(); g = torch.einsum('ij->ji', h); h += 1; return g * 3",
    "h = w.exp(); g = nn.AlphaDropout().eval()(h); h += 1; return g * 3",
    "h = w.exp(); g = nn.functional.dropout1d(h, training=False); h += 1; return g * 3",
    "h = w.flatten().exp(); g = torch.cartesian_prod(h); h += 1; return g * 3",
    "h = w.exp(); g = nn.Sequential()(h); h += 1; return g * 3",
    "h = w.exp() - 2; out = h.sin(); r = nn.functional.relu(h, True); return out + r + h",
    "h = w.exp() - 2; r = nn.functional.leaky_relu(h.tanh(), 0.2, True); return r",
    "h = w.tanh(); nn.functional.elu(h, 0.5, True); return h + 1",
    "act = nn.functional.leaky_relu; return act(w.tanh(), 0.2, True)",
    "b = Box(); b.act = nn.functional.leaky_relu; return b.act(w.tanh(), 0.2, True)",
    "b = Box(); b.act = nn.functional.elu; h = w.tanh(); b.act(h, 0.5, True); return h + 1",
    "h = w.exp() - 2; r = nn.LeakyReLU(0.2, True)(h.tanh()); return r",
]
PROGRAM = """import collections, functools, torch
from torch import nn

class Box: pass

def double(t):
    t *= 2
    return t

def f(w):
    {}
"""


def built(source):
    namespace = {}
    exec(source, namespace)
    return namespace["f"]


@pytest.mark.parametrize("header", ["", "%%gradwatch\n"], ids=["plain", "watched"])
@pytest.mark.parametrize("body", BODIES)
def test_the_fix_keeps_the_values_and_gives_true_gradients(session, body, header):
    source = PROGRAM.format(body)
    session.ok(source, "w = torch.linspace(-1, 1, 6).double().view(2, 3).requires_grad_()")
    (edit,) = session.diagnose(f"{header}f(w).sum().backward()").fixes[0].edits
    mended, w = built(edit.after), session["w"]
    assert torch.equal(mended(w), built(source)(w.detach()))
    assert torch.autograd.gradcheck(mended, w)


@pytest.mark.parametrize("lazy", ["map(torch.sin, [h])", "(t.sin() for t in [h])"])
def test_a_copy_for_a_reader_that_may_run_after_the_write_is_not_safe(session, lazy):
    source = PROGRAM.format(f"h = w.exp(); later = {lazy}; h *= 2; return next(later)")
    session.ok(source, "w = torch.ones(3, requires_grad=True)")
    assert session.diagnose("f(w).sum().backward()").fixes[0].safety == "review"


def test_a_write_that_cannot_be_rewritten_gets_no_fix_that_changes_nothing(session):
    source = PROGRAM.format("b = Box(); b.act = eval('nn.functional.elu'); return b.act(w.tanh(), 0.5, True)")
    session.ok(source, "w = torch.ones(3, requires_grad=True)")
    finding = session.diagnose("%%gradwatch\nf(w).sum().backward()")
    assert finding.code == "modified-in-place"
    assert [fix.title for fix in finding.fixes if not fix.edits] == []
