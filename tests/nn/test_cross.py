import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from backends import meta_as_gpu, use_kernels
from support import python
from torch._subclasses import FakeTensorMode

from lowcross.nn import CrossNet, fused, sweeps, tiled
from lowcross.nn.cross import VectorCrossNet
from lowcross.nn.fused import FusedStack
from lowcross.nn.lean import stack_type
from lowcross.nn.tracing import being_traced

NORMS = [None, "batch", "layer", "both"]


def scrambled(width=7, layers=3, rank=2, norm=None, dtype=torch.float64, **options):
    """A stack in which no weight is zero, one or symmetric."""
    torch.manual_seed(0)
    net = CrossNet(width, layers, rank, norm, **options).to(dtype)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.3 * torch.randn_like(parameter) / (1 if parameter.dim() == 1 else width**0.5)
    return net


def plain_twin(net):
    twin = copy.deepcopy(net)
    twin.lean = False
    return twin


def everything(net, x, upstream):
    """The output, every gradient and every buffer."""
    x = x.clone().requires_grad_()
    out = net(x)
    return [out, *torch.autograd.grad(out, [x, *net.parameters()], upstream.to(out.dtype)), *net.buffers()]


@pytest.mark.parametrize("rank", [2, None])
@pytest.mark.parametrize("is_lean", [True, False])
def test_equals_the_formula_written_as_loops(rank, is_lean):
    net, x0 = scrambled(5, 3, rank, lean=is_lean), np.random.default_rng(0).normal(size=(4, 5))
    x = x0
    for layer in net.layers:
        matrix = (layer.down @ layer.up if rank else layer.weight).tolist()
        term = [
            [sum(row[k] * matrix[k][j] for k in range(5)) + layer.bias.tolist()[j] for j in range(5)]
            for row in x
        ]
        x = x0 * np.array(term) + x
    np.testing.assert_allclose(net(torch.from_numpy(x0)).detach(), x, rtol=1e-12)


def test_vector_cross_equals_the_formula_of_2017():
    net, x0 = VectorCrossNet(3, 2).double(), np.array([[1.0, -2.0, 0.5]])
    net.bias.data.normal_()
    x = x0[0]
    for weight, bias in zip(net.weight.detach().numpy(), net.bias.detach().numpy(), strict=True):
        x = np.outer(x0[0], x) @ weight + bias + x
    np.testing.assert_allclose(net(torch.from_numpy(x0)).detach()[0], x)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("rows", "layers"), [(1, 2), (9, 1), (100, 4)])
@pytest.mark.parametrize("norm", NORMS)
def test_lean_path_equals_the_plain_twin(norm, rows, layers, training, monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE_BYTES", 1)  # several tiles, the last one shorter
    net = scrambled(7, layers, 3, norm).train(training)
    x, upstream = torch.randn(2, rows, 7, dtype=torch.float64)
    expected = everything(plain_twin(net), x, upstream)
    torch.testing.assert_close(everything(net, x, upstream), expected, atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize("norm", NORMS)
def test_kernels_in_float32_agree_with_the_twin_in_float64(norm):
    net, (x, upstream) = scrambled(37, 3, 5, norm, torch.float32), torch.randn(2, 150, 37) / 2
    expected = everything(plain_twin(net).double(), x.double(), upstream)
    with use_kernels(True):
        for ours, theirs in zip(everything(net, x, upstream), expected, strict=True):
            assert (ours - theirs).double().norm() <= 1e-4 * theirs.double().norm() + 1e-6


@pytest.fixture
def poisoned():
    """Empty tensors hold NaN, so that reading one shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def is_fused(net, x):
    return stack_type(x, [layer.lean_weights() for layer in net.layers]) is FusedStack


@pytest.mark.parametrize("seed", range(16))
def test_strips_of_columns_agree_with_the_twin_on_any_number_of_threads(seed, monkeypatch, poisoned):
    random = np.random.default_rng(seed)
    rows, width, layers, rank, threads = random.integers([256, 17, 1, 1, 1], [400, 300, 5, 40, 9]).tolist()
    monkeypatch.setattr(fused, "MOST_UNCUT", 0)
    monkeypatch.setattr(sweeps, "STRIP", 64)
    monkeypatch.setattr(
        sweeps, "torch", SimpleNamespace(**vars(torch) | {"get_num_threads": lambda: threads})
    )
    net = scrambled(width, layers, rank, [None, "batch"][seed % 2], torch.float32)
    x, upstream = torch.randn(2, rows, width) / 2
    assert is_fused(net, x)
    expected = everything(plain_twin(net).double(), x.double(), upstream)
    for ours, theirs in zip(everything(net, x, upstream), expected, strict=True):
        assert (ours - theirs).double().norm() <= 1e-4 * theirs.double().norm() + 1e-6


def test_the_fused_kernel_refuses_weights_that_it_could_not_read():
    odd, x = CrossNet(40, 2, 4), torch.randn(300, 40)
    odd.layers[1] = CrossNet(40, 1, 80).layers[0]
    for net, cause in ((odd, r"layer 1 has the shape \(40, 80\)"), (CrossNet(40, device="meta"), "on meta")):
        with pytest.raises(ValueError, match=cause):
            net(x)


@pytest.mark.parametrize(
    ("rows", "width", "layers", "rank"), [(512, 64, 1, 16), (577, 131, 3, 5), (600, 20, 2, 33)]
)
@pytest.mark.parametrize("norm", [None, "layer", "both"])
def test_the_fused_kernel_agrees_with_the_twin_in_float64(rows, width, layers, rank, norm, poisoned):
    net, (x, upstream) = scrambled(width, layers, rank, norm, torch.float32), torch.randn(2, rows, width) / 2
    net.eval()  # BatchNorm is then folded into the weights.
    assert is_fused(net, x)
    expected = everything(plain_twin(net).double(), x.double(), upstream)
    for ours, theirs in zip(everything(net, x, upstream), expected, strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


@pytest.mark.parametrize(("width", "rank"), [(70, 8), (130, 70), (1400, 100)])
def test_the_fused_kernel_in_bfloat16_is_off_by_rounding_alone(width, rank, poisoned):
    net, (x, upstream) = scrambled(width, 2, rank, None, torch.float32), torch.randn(2, 520, width).bfloat16()
    assert is_fused(net, x)
    expected = everything(plain_twin(net).double(), x.double(), upstream.double())
    for ours, theirs in zip(everything(net, x, upstream), expected, strict=True):
        assert (ours - theirs).norm() <= 2**-7 * theirs.norm()


@pytest.mark.parametrize("norm", NORMS)
def test_autocast_stays_near_float32(norm):
    net, (x, upstream) = scrambled(40, 2, 4, norm, torch.float32), torch.randn(2, 200, 40) / 2
    expected = everything(plain_twin(net), x, upstream)
    with torch.autocast("cpu", torch.bfloat16):
        results = everything(net, x, upstream)
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).float().norm() <= 0.05 * theirs.float().norm() + 1e-3


@pytest.mark.parametrize("norm", NORMS)
def test_first_and_second_derivatives_pass_gradcheck(norm):
    net, x = scrambled(4, 2, 2, norm), torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    inputs = (x, *net.parameters())  # gradcheck nudges them in place
    assert torch.autograd.gradcheck(lambda x, *_: net(x), inputs)
    assert torch.autograd.gradgradcheck(lambda x, *_: net(x), inputs, fast_mode=True)


@pytest.mark.parametrize("norm", NORMS)
def test_only_the_input_is_kept_at_full_width(norm):
    kept, x = [], torch.randn(64, 50, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor
    ):
        CrossNet(50, 4, 3, norm)(x)
    assert [tensor.data_ptr() for tensor in kept if tensor.numel() >= x.numel()] == [x.data_ptr()]


@pytest.mark.parametrize("shape", [(7,), (0, 7), (2, 3, 7)])
def test_takes_any_leading_dimensions(shape):
    net, x = scrambled(), torch.randn(shape, dtype=torch.float64)
    torch.testing.assert_close(net(x), plain_twin(net)(x.reshape(-1, 7)).reshape(shape))


def test_leaves_its_input_and_the_upstream_gradient_alone():
    x, upstream = torch.randn(2, 300, 20)
    before = x.clone(), upstream.clone()
    CrossNet(20, 3, 4)(x.requires_grad_()).backward(upstream)
    assert torch.equal(x, before[0]) and torch.equal(upstream, before[1])


def test_compiles_as_one_graph_and_works_under_torch_func():
    net, x = scrambled(norm="layer"), torch.randn(6, 7, dtype=torch.float64)
    torch.testing.assert_close(torch.compile(net, backend="aot_eager", fullgraph=True)(x), net(x))
    torch.testing.assert_close(torch.vmap(net)(x), net(x))


@pytest.mark.parametrize(
    ("rule", "width", "rank"),
    [("auto", 1000, 16), ("auto", 5000, 32), ("auto", 5001, 64), ("sqrt", 1600, 20)],
)
def test_rank_rules(rule, width, rank):
    assert CrossNet(width, 1, rule).layers[0].down.shape == (width, rank)


@pytest.mark.parametrize("arguments", [{"rank": 0}, {"rank": "big"}, {"norm": "group"}, {"layers": 0}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        CrossNet(8, **arguments)


def test_importing_the_layer_loads_only_pytorch():
    code = "import sys, lowcross.nn; print(*{'numba', 'pyarrow', 'rich', 'safetensors'} & set(sys.modules))"
    assert python("-c", code).strip() == ""


@pytest.mark.gpu
@pytest.mark.parametrize("norm", NORMS)
def test_lean_path_equals_the_plain_twin_on_a_gpu(norm):
    net, (x, upstream) = (
        scrambled(norm=norm).cuda(),
        torch.randn(2, 100, 7, dtype=torch.float64, device="cuda"),
    )
    expected = everything(plain_twin(net), x, upstream)
    torch.testing.assert_close(everything(net, x, upstream), expected, atol=1e-9, rtol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("norm", NORMS)
def test_a_gpus_kernels_agree_with_the_twin_in_float64(norm, dtype, tolerance):
    net, (x, upstream) = (
        scrambled(429, 3, 32, norm, torch.float32).cuda(),
        torch.randn(2, 1024, 429).cuda() / 2,
    )
    expected = everything(plain_twin(net).double(), x.double(), upstream)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
        results = everything(net, x, upstream)
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm() + 1e-3


def test_symbolic_tracing_gives_the_same_function():
    net, x = CrossNet(6, 2, 3, "layer"), torch.randn(4, 5, 6)
    torch.testing.assert_close(torch.fx.symbolic_trace(net)(x), net(x))


def test_pytorch_still_tells_when_it_is_tracing():
    seen = []
    torch.func.vmap(lambda x: seen.append(being_traced()) or x)(torch.ones(2))
    assert seen == [True] and not being_traced()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_an_export_takes_any_batch_size(norm, training):
    net, example = scrambled(layers=1, norm=norm).train(training), torch.randn(4, 7, dtype=torch.float64)
    shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(copy.deepcopy(net), (example,), dynamic_shapes=shapes).module()
    for rows in (2, 33) if training else (1, 2, 33):
        x = torch.randn(rows, 7, dtype=torch.float64)
        torch.testing.assert_close(exported(x), net(x))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_one_compiled_graph_serves_every_batch_size(norm, training):
    torch.compiler.reset()
    net, graphs = scrambled(layers=1, norm=norm).train(training), []
    compiled = torch.compile(
        copy.deepcopy(net),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    for rows in (4, 9, 33):
        x = torch.randn(rows, 7, dtype=torch.float64)
        torch.testing.assert_close(compiled(x), net(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("rank", [3, None])
def test_a_seed_gives_xavier_normal_weights_in_the_order_of_the_layers(rank):
    torch.manual_seed(5)
    matrices = [
        item for item in CrossNet(20, 2, rank, "both", init_scale=0.5).parameters() if item.dim() == 2
    ]
    torch.manual_seed(5)
    for matrix in matrices:
        assert torch.equal(matrix, torch.normal(0, 0.5 * (2 / sum(matrix.shape)) ** 0.5, matrix.shape))


@pytest.mark.parametrize("rank", [3, None])
def test_a_reset_gives_a_new_stack_after_training_or_the_meta_device(rank):
    options = {"width": 7, "layers": 2, "rank": rank, "norm": "both", "dtype": torch.float64}
    used, unborn = scrambled(**options), CrossNet(**options, device="meta")
    used(torch.randn(5, 7, dtype=torch.float64))
    assert all(item.is_meta for item in unborn.state_dict().values())
    torch.manual_seed(1)
    expected = CrossNet(**options).state_dict()
    assert {item.dtype for item in expected.values()} == {torch.float64, torch.int64}
    for net in (used, unborn.to_empty(device="cpu")):
        torch.manual_seed(1)
        net.reset_parameters()
        torch.testing.assert_close(net.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "part", ["layers.1", "layers.0.batch_norm", "layers.2.layer_norm", "layers.0.dropout"]
)
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_on_any_part_runs_and_the_lean_path_returns_without_it(part, kind):
    net, calls = scrambled(norm="both"), []
    x = torch.randn(5, 7, dtype=torch.float64, requires_grad=True)
    with getattr(net.get_submodule(part), f"register_{kind}_hook")(lambda *_: calls.append(part)):
        net(x).sum().backward()
    assert calls == [part] and all(layer.has_lean_path() for layer in net.layers)


def test_a_global_hook_sees_each_layer():
    net, seen = CrossNet(7, 2, 2), []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        net(torch.randn(5, 7))
    assert set(net.layers) <= set(seen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", NORMS)
def test_a_large_batch_on_another_device_takes_that_devices_kernels(norm, dtype):
    net, x = CrossNet(429, norm=norm, device="meta"), torch.empty(1024, 429, device="meta", dtype=dtype)
    with meta_as_gpu() as launched:
        assert all(item.is_meta for item in everything(net, x, x))
    assert launched == {"gate_kernel", "gate_backward_kernel"}


@pytest.mark.filterwarnings("error")  # PyTorch warns of reading a fake tensor's address.
@pytest.mark.parametrize("width", [429, 2000])
def test_fake_tensors_are_never_handed_to_a_kernel(width):
    with FakeTensorMode():
        x = torch.empty(1024, width)
        assert everything(CrossNet(width), x, x)[1].shape == x.shape
