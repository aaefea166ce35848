import pytest
import torch
from support import rich_clicks, trainer

from lowcross.jit.product import PAIRS_ARE_FASTER
from lowcross.kernels import use_kernels

SHAPES = [
    {"tower": (40, 33, 7), "rank": 5, "cross_layers": 3, "dropout": 0.3},
    {"label": "click,visits", "position": "colour", "norm": "layer", "threads": 1},
    {"arrangement": "cross-only", "rank": 70},
    {"model": "mlp", "tower": (200,)},
]


@pytest.mark.parametrize("precision", ["fp32", "bf16"][: 1 + PAIRS_ARE_FASTER])
@pytest.mark.parametrize("options", SHAPES, ids=lambda options: next(iter(options)))
def test_the_kernel_gives_the_loss_and_the_gradients_of_autograd(options, precision, tmp_path):
    run = trainer(rich_clicks(300), tmp_path, batch_size=150, precision=precision, **options)
    generator = torch.Generator().manual_seed(0)
    run.optimiser.weights += 0.05 * torch.randn(len(run.optimiser.weights), generator=generator)
    run.dtype, found = torch.float32, []
    for batch in run.batches.epoch(0):  # The second batch finds what the first left in the scratch.
        x0 = torch.randn(150, run.network.embeddings.width, generator=generator) / 2
        for method in (run._fused, run._with_autograd):
            with use_kernels(True):
                loss, grad = method(x0.clone(), batch, torch.tensor(0.01), torch.Generator().manual_seed(1))
            found.append(
                [loss, grad, *(p.grad.clone() for p in run.network.parameters() if p.grad is not None)]
            )
            run.optimiser.grads.zero_()
        for ours, theirs in zip(*found[-2:], strict=True):
            assert (ours - theirs).norm() <= (1e-5 if precision == "fp32" else 0.08) * theirs.norm()
