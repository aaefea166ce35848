"""`CrossNet.from_state_dict` beside the real TorchRec modules, and the sharded example on two ranks."""

import sys
from pathlib import Path

import torch
from harness import arguments, heading, output, row
from torchrec.modules import crossnet

from lowcross.nn import CrossNet


def main():
    device = arguments(__doc__).device
    torch.manual_seed(0)
    heading("module", "largest difference in outputs", "in the input's gradient")
    for peer in (crossnet.LowRankCrossNet(429, 3, 32).to(device), crossnet.CrossNet(429, 3).to(device)):
        for bias in peer.bias:
            torch.nn.init.normal_(bias, std=0.1)
        x = torch.randn(1024, 429, device=device).mul_(0.3).requires_grad_()
        outputs = [net(x) for net in (peer, CrossNet.from_state_dict(peer.state_dict()))]
        grads = [torch.autograd.grad(out.sum(), x)[0] for out in outputs]
        row(type(peer).__name__, *(f"{(a - b).abs().max():.0e}" for a, b in (outputs, grads)))
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    print(
        f"\n{output(sys.executable, *launcher, Path(__file__).parents[1] / 'examples/torchrec_sharded.py')}"
    )


if __name__ == "__main__":
    main()
