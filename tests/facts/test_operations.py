"""The table of operations says what real autograd does."""

import inspect
import itertools
import warnings
from contextlib import suppress
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from grad_doctor.facts import operations as ops
from grad_doctor.facts.operations import Role

OTHER = object()
ARGUMENTS = [(), (OTHER,), (1,), (0, 1), ([1],), (0, 0, 1), (0, 1, 1), (0, (2, 1)), (2, 2), ((1, 0),), (4,)]
LEFT_OUT = {
    # They have effects, or are torch's own plumbing.
    "backward", "register_hook", "register_post_accumulate_grad_hook", "resize", "resize_as", "module_load",
    "new", "index", "slice_inverse", "unsafe_chunk", "unsafe_split", "hash_tensor", "lu", "linalg_lu",
    # On a dense float tensor they return that very tensor, and copy when there is a reason to call them.
    "conj", "conj_physical", "resolve_conj", "resolve_neg", "positive", "to_dense", "type_as", "sum_to_size",
    "dequantize",
    # They stay in the graph with a zero or missing derivative, and are mended as discrete ones are.
    "bernoulli", "heaviside", "histogram",
}  # fmt: skip


def candidates():
    for name in dir(torch.Tensor):
        if not (name.startswith("_") or name.endswith("_") or name in LEFT_OUT):
            yield name, getattr(torch.Tensor, name)
    for function in vars(torch.linalg).values():
        if type(function) is type(len) and function.__name__ not in LEFT_OUT:
            yield function.__name__, function
    for name in ("relu", "softmax", "log_softmax", "sigmoid", "tanh"):
        yield name, getattr(F, name)


def attempt(function, arguments):
    """A leaf, a tensor computed from it, and the function's first result on that."""
    leaf = torch.tensor([[0.7, 0.2], [0.2, 0.6]], requires_grad=True)
    source = leaf.clone()
    other = torch.tensor([[0.4, 0.3], [0.1, 0.9]])
    result = function(source, *(other if given is OTHER else given for given in arguments))
    return leaf, source, result[0] if isinstance(result, tuple) else result


@cache
def callable_operations():
    """By the name that a trace sees, a way to call each function that takes one of `ARGUMENTS`."""
    found = {}
    for name, function in candidates():
        for arguments in ARGUMENTS if callable(function) else ():
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = attempt(function, arguments)[2]
                if isinstance(result, torch.Tensor) and result.layout is torch.strided:
                    found[name] = function, arguments
                    break
    return found


def those_that(test):
    """The table's names for the operations whose real behaviour passes a test."""
    return {ops.canonical(name)[0] for name, call in callable_operations().items() if test(*attempt(*call))}


def known():
    return those_that(lambda *_: True)


def fails(action):
    try:
        action()
    except RuntimeError:
        return True
    return False


def backward(result):
    result.backward(torch.rand_like(result))


pytestmark = pytest.mark.filterwarnings("ignore")


def test_views_are_what_shares_memory():
    views = those_that(lambda _, source, result: result.untyped_storage() is source.untyped_storage())
    assert views == ops.VIEWS & known()
    assert {"ravel", "adjoint", "swapdims", "hsplit", "vsplit"} <= views


def may_share(function):
    """Whether some plain call of it hands out its input's memory, and does not write there."""
    for rank, arguments in itertools.product(range(1, 6), [*ARGUMENTS, (0,), (0.5, False)]):
        source = torch.full([2] * rank, -0.5, requires_grad=True).clone()
        with suppress(Exception):
            result = function(source, *(source.clone() if given is OTHER else given for given in arguments))
            first = result[0] if isinstance(result, tuple) else result
            if first.untyped_storage() is source.untyped_storage() and not source._version:
                return True
    return False


def layers():
    for name, kind in vars(nn).items():
        with suppress(TypeError):
            if issubclass(kind, nn.Module) and kind is not nn.Sequential:
                yield name, kind().eval()


def test_whatever_can_give_a_tensor_a_second_name_is_listed():
    # Native kernels for one backend, or of one layer, do not all check their arguments.
    unchecked = ("quantiz", "fbgemm", "cudnn", "miopen", "mkldnn", "lstm", "gru", "rnn", "_norm", "pool")
    plumbing = {"index", "module_load", "resize", "resize_as", "slice_inverse", "backward"}
    overridable = torch.overrides.get_overridable_functions()
    functions = [
        (f.__name__, f) for space in (torch, torch.functional, F, torch.Tensor) for f in overridable[space]
    ]
    found = {
        ops.canonical(name)[0]
        for name, function in [*functions, *layers()]
        if not (
            name[0] == "_" or name[-1] == "_" or name in plumbing or any(part in name for part in unchecked)
        )
        and may_share(function)
    }
    assert {"view", "dropout1d", "AlphaDropout", "cartesian_prod"} < found <= ops.VIEWS | ops.MAY_SHARE


def test_the_place_of_inplace_is_that_of_torchs_signatures():
    functions = {name: f for name, f in vars(F).items() if inspect.isfunction(f) and name[0] != "_"}
    takes = {name: list(inspect.signature(function).parameters) for name, function in functions.items()}
    assert {
        name: names.index("inplace") for name, names in takes.items() if "inplace" in names
    } == ops.INPLACE_AT


def test_what_loses_the_graph_is_a_cut_discrete_or_a_source():
    lost = those_that(lambda _, source, result: not result.requires_grad)
    assert lost == {op for op in known() if ops.role(op) in (Role.CUT, Role.DISCRETE, Role.SOURCE)}


def test_flat_operations_give_zeros():
    def flat(leaf, _, result):
        return (
            result.requires_grad
            and not fails(lambda: backward(result))
            and leaf.grad is not None
            and not leaf.grad.any()
        )

    assert those_that(flat) >= ops.FLAT


def test_what_saves_nothing_runs_backward_twice():
    def twice(_, source, result):
        return result.requires_grad and not fails(lambda: (backward(result), backward(result)))

    differentiable = {op for op in known() if ops.role(op) is Role.FLOW}
    assert {"add", "cumsum", "view"} < ops.SAVES_NOTHING & differentiable <= those_that(twice)


def test_what_saves_its_result_fails_once_that_is_overwritten():
    def spoilt(_, source, result):
        if not result.requires_grad or result._is_view() or result is source:
            return False
        return fails(lambda: backward(result.add_(1)))

    def needs_input(_, source, result):
        return result.requires_grad and fails(lambda: (source.add_(1), backward(result)))

    assert {"exp", "inv"} < ops.SAVES_RESULT & known() <= those_that(spoilt) - those_that(needs_input)
    assert {"norm", "det"} < ops.SAVES_BOTH & known() <= those_that(spoilt) & those_that(needs_input)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (torch.linalg.inv, "inv"),
        (torch.linalg.eigh, "eigh"),
        (torch.special.logit, "logit"),
        (torch.inverse, "inv"),
    ],
)
def test_the_names_that_a_trace_sees_are_found(function, op):
    assert ops.canonical(function.__name__) == (op, False)
    assert op in ops.UNSTABLE
