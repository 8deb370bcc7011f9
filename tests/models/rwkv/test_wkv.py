import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from llmtrain.models.rwkv import chunked, operator, recurrent
from llmtrain.models.rwkv.operator import Wkv, example_inputs


def extreme(version, inputs, generator):
    """Decays from none to total, keys past the range of `exp`, and in version 7 one key again and again."""
    if version == 4:
        k, v, g, u = inputs
        return [60 * k, v, -(torch.rand(g.shape, generator=generator) * 13 - 8).exp(), u]
    if version == 6:
        r, k, v, g, u = inputs
        return [r, k, v, -(torch.rand(g.shape, generator=generator) * 16 - 9).exp(), u]
    r, k, v, g, a, _ = inputs
    repeated = a[:, :1].expand_as(a)
    return [r, k, v, torch.where(g[:, :1] < -0.3, -0.6065, -1e-6).expand_as(g), repeated, -0.999 * repeated]


def form(name):
    version, wkv = int(name[0]), Wkv(int(name[0]))
    if "C++" in name:
        assert wkv.use_cpu_kernels() is None
    return version, wkv


each_form = pytest.mark.parametrize("name", ["4 chunked", "6 chunked", "7 chunked", "4 C++", "7 C++"])


@pytest.mark.slow
@each_form
@settings(max_examples=25)
@given(
    st.integers(1, 140),
    st.sampled_from([1, 5, 8, 40]),
    st.booleans(),
    st.sampled_from([0, 0.03, 0.5]),
    st.integers(0, 999),
)
def test_each_form_in_fp32_equals_the_recurrence_in_fp64(name, length, head_size, is_extreme, edges, seed):
    version, wkv = form(name)
    generator = torch.Generator().manual_seed(seed)
    inputs = example_inputs(version, 2, length, 3, head_size, generator)
    inputs = [x.clone().requires_grad_() for x in (extreme(version, inputs, generator) if is_extreme else inputs)]
    starts = torch.rand(2, length, generator=generator) < edges if edges else None

    expected = getattr(recurrent, f"wkv{version}")(*(x.double() for x in inputs), starts, None)[0]
    direction = torch.randn(expected.shape, generator=generator)
    results = [
        (y, *torch.autograd.grad((y * direction).sum(), inputs, materialize_grads=True))
        for y in (wkv(*inputs, starts=starts, memory=None), expected)
    ]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * (theirs.norm() + 1)


@pytest.mark.parametrize("version", [4, 6, 7])
def test_recurrence_starts_afresh_at_a_segments_edge(version):
    inputs = example_inputs(version, 1, 12, 2, 4, torch.Generator().manual_seed(0))
    run = getattr(recurrent, f"wkv{version}")
    alone = run(*(x[:, 5:] if x.ndim > 2 else x for x in inputs), None, None)[0]
    torch.testing.assert_close(run(*inputs, F.one_hot(torch.tensor([5]), 12).bool(), None)[0][:, 5:], alone)


@each_form
def test_bf16_inputs_are_computed_in_fp32_even_under_autocast(name):
    version, wkv = form(name)
    inputs = [x.bfloat16() for x in example_inputs(version, 1, 70, 2, 8, torch.Generator().manual_seed(0))]
    with torch.autocast("cpu", torch.bfloat16):
        y = wkv(*inputs, starts=None, memory=None)
    expected = getattr(recurrent, f"wkv{version}")(*(x.double() for x in inputs), None, None)[0]
    torch.testing.assert_close(y.double(), expected, rtol=1e-4, atol=1e-4)


@each_form
def test_memory_kept_for_the_backward_pass_is_linear_in_length(name):
    version, wkv = form(name)

    def kept(length):
        storages = {}
        inputs = [x.clone().requires_grad_() for x in example_inputs(version, 1, length, 1, 16, torch.Generator())]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: (storages.update({x.untyped_storage().data_ptr(): x}), x)[1], lambda x: x
        ):
            wkv(*inputs, starts=None, memory=None)
        return sum(x.untyped_storage().nbytes() for x in storages.values())

    assert kept(2048) < 4.3 * kept(512)


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.0, None), (1.1, "differs"), (float("nan"), "differs"), (None, "failed")]
)
def test_a_kernel_is_used_only_if_it_passes_the_check(monkeypatch, factor, verdict):
    monkeypatch.setattr(operator, "find_spec", lambda name: True)
    wkv, calls = Wkv(7), []
    wkv._kernel = lambda dtype, *inputs: calls.append(1) or chunked.wkv7(*inputs, None, 32) * factor
    reason = wkv.use_kernels(2, 8, torch.bfloat16, torch.device("cpu"))
    wkv(*example_inputs(7, 1, 4, 2, 8, torch.Generator()), starts=None, memory=None)
    assert (reason is None and len(calls) == 2) if verdict is None else (verdict in reason and len(calls) == 1)
