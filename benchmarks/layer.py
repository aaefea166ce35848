"""The cross layer alone: forward and backward in float32."""

import functools
import statistics
from itertools import accumulate

import torch
from harness import alternate, arguments, ceiling, heading, ratio, row, seconds, spread
from peer_steps import RecipeCross
from torch.profiler import ProfilerActivity, profile
from torchrec.modules.crossnet import LowRankCrossNet

from lowcross.nn import CrossNet


class Pass:
    """One stack with its input and upstream gradient."""

    def __init__(self, peer, rows, width, rank, layers, norm, device):
        if not peer:
            net = CrossNet(width, layers, rank, norm)
        else:
            net = RecipeCross(width, layers, rank, norm) if norm else LowRankCrossNet(width, layers, rank)
        self.net, self.device = net.to(device), device
        self.x = torch.randn(rows, width, device=device).mul_(0.3).requires_grad_()
        self.grad = torch.randn_like(self.x)
        self()

    def __call__(self):
        out = self.net(self.x)
        torch.autograd.grad(out, [self.x, *self.net.parameters()], self.grad)

    def milliseconds(self):
        return 1e3 * seconds(self, self.device, least=0.3)

    def megabytes(self):
        """The peak of what PyTorch allocates in a pass: the output and every gradient count."""
        if self.device != "cpu":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self()
            return (torch.cuda.max_memory_allocated() - before) / 1e6
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            self()
        events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def contest(options, *shape):
    """Times and peaks: ours, then the peer's."""
    passes = [Pass(peer, *shape, options.device) for peer in (False, True)]
    times = alternate({index: item.milliseconds for index, item in enumerate(passes)}, options.rounds)
    return times[0], times[1], passes[0].megabytes(), passes[1].megabytes()


def chart(path, widths, results):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for panel, at, title in zip(panels, (0, 2), ("Time (ms)", "Peak memory (MB)"), strict=True):
        for name, shift, colour in (
            ("TorchRec LowRankCrossNet", 1, "#8a8f98"),
            ("lowcross CrossNet", 0, "#1f6feb"),
        ):
            values = [result[at + shift] for result in results]
            values = [statistics.median(value) if at == 0 else value for value in values]
            panel.plot(widths, values, "o-", label=name, color=colour)
        panel.set(xlabel="width", ylim=0, title=title)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    figure.suptitle("Forward and backward: batch 4,096, rank 64, 6 layers, float32. Lower is better.")
    figure.savefig(path, dpi=110)


def main():
    options = arguments(__doc__, rounds=7, chart="")
    top, run = ceiling(options.device), functools.cache(functools.partial(contest, options))
    print(f"Ceiling: {top / 1e9:.0f} GFLOP/s. A peer with a norm is plain PyTorch; without, TorchRec.")
    heading(
        "batch × width, rank, layers",
        "norm",
        "ms",
        "peer's ms",
        "as fast",
        "of ceiling",
        "MB",
        "peer's MB",
        "share",
    )
    shapes = [(1024, width, rank, 3, None) for width, rank in ((429, 32), (2000, 32), (5120, 64))]
    shapes += [(4096, 5120, 64, 6, norm) for norm in (None, "batch", "layer")]
    for shape in shapes:
        (rows, width, rank, layers, norm), (ours, peer, our_peak, peer_peak) = shape, run(*shape)
        busy = 12 * rows * width * rank * layers / (statistics.median(ours) / 1e3) / top
        times = spread(ours, ",.1f"), spread(peer, ",.1f"), ratio(peer, ours), f"{busy:.0%}"
        peaks = f"{our_peak:,.0f}", f"{peer_peak:,.0f}", f"1/{peer_peak / our_peak:.1f}"
        row(f"{rows:,} × {width:,}, {rank}, {layers}", norm or "none", *times, *peaks)
    few, many = (Pass(False, 4096, 5120, 64, layers, None, options.device).megabytes() for layers in (3, 12))
    print(f"\nThe large shape takes {few:.0f} MB at 3 layers and {many:.0f} MB at 12: {many / few:.2f}×.")
    if options.chart:
        widths = [640, 1280, 2560, 5120]
        chart(options.chart, widths, [run(4096, width, 64, 6, None) for width in widths])


if __name__ == "__main__":
    main()
