import numpy as np
import pytest
import torch

from lowcross.nn import CrossNet

WIDTH, RANK, LAYERS = 6, 2, 3
random = torch.Generator().manual_seed(0)
W, V, U, B = (
    torch.randn(LAYERS, *shape, generator=random, dtype=torch.float64) / 3
    for shape in [(WIDTH, WIDTH), (RANK, WIDTH), (WIDTH, RANK), (WIDTH,)]
)
X = torch.randn(5, WIDTH, generator=random, dtype=torch.float64)


def numbered(pattern, tensors):
    return {pattern.format(index): tensor for index, tensor in enumerate(tensors)}


LAYOUTS = {
    "torchrec-low-rank": (
        numbered("V_kernels.{}", V) | numbered("W_kernels.{}", U) | numbered("bias.{}", B),
        U @ V,
    ),
    "torchrec-full": (numbered("kernels.{}", W) | numbered("bias.{}", B[..., None]), W),
    "fuxictr": (numbered("cross_layers.{}.weight", W) | numbered("cross_layers.{}.bias", B), W),
    "deepctr": ({"kernels": W, "bias": B[..., None]}, W),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_imported_weights_act_on_column_vectors_as_the_peers_apply_them(name):
    state, matrices = LAYOUTS[name]
    x = X.T
    for matrix, bias in zip(matrices, B, strict=True):
        x = X.T * (matrix @ x + bias[:, None]) + x
    torch.testing.assert_close(CrossNet.from_state_dict(state)(X), x.T)


@pytest.mark.parametrize("norm", [None, "batch", "layer", "both"])
def test_its_own_state_dict_comes_back_as_a_copy(norm):
    net = CrossNet(WIDTH, 2, RANK, norm).double()
    net(X)
    twin = CrossNet.from_state_dict(net.state_dict())
    torch.testing.assert_close(twin.eval()(X), net.eval()(X))
    assert twin.layers[0].up.requires_grad and twin.layers[0].up.data_ptr() != net.layers[0].up.data_ptr()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (numbered("w.{}.weight", W) | numbered("b.{}", B), "torch-rechub"),
        ({"kernels": W[..., :1], "bias": B[..., None]}, "matrix cross layers"),
        ({"head.weight": B}, "no known layout"),
        ({}, "no first cross layer"),
    ],
)
def test_other_layouts_are_refused(state, message):
    with pytest.raises(ValueError, match=message):
        CrossNet.from_state_dict(state)


def test_compression_is_exact_at_the_true_rank_and_reports_its_error_below():
    full = CrossNet.from_state_dict({"kernels": U @ V, "bias": B[..., None]})
    exact, errors = full.compress(RANK)
    torch.testing.assert_close(exact(X), full(X))
    assert max(errors) < 1e-12 and full.rank is None
    values = np.linalg.svd((U @ V).numpy(), compute_uv=False)
    np.testing.assert_allclose(full.compress(1)[1], values[:, 1] / np.linalg.norm(values, axis=1))
