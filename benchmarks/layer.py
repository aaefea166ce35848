"""The cross layer alone: forward and backward, beside TorchRec's. Each takes its better precision."""

import statistics
from functools import cache
from itertools import accumulate

import torch
from harness import alternate, arguments, heading, ratio, row, seconds, spread
from peer_steps import RecipeCross, has_torchrec
from torch.profiler import ProfilerActivity, profile

from lowcross.nn import CrossNet
from lowcross.training.hardware import has_bf16

SHAPES = [(1024, width, rank, 3, None) for width, rank in ((429, 32), (2000, 32), (5120, 64))]
SHAPES += [(4096, 5120, 64, 6, norm) for norm in (None, "batch", "layer")]


def precisions(device):
    """Those worth trying. A device without bfloat16 of its own is many times slower in it."""
    return {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if has_bf16(device) else {})


class Pass:
    """One stack with its input and upstream gradient."""

    def __init__(self, peer, rows, width, rank, layers, norm, device, precision="fp32"):
        if not peer:
            net = CrossNet(width, layers, rank, norm)
        elif norm or not has_torchrec("cpu"):
            net = RecipeCross(width, layers, rank, norm)
        else:
            from torchrec.modules.crossnet import LowRankCrossNet

            net = LowRankCrossNet(width, layers, rank)
        self.device, self.precision, dtype = device, precision, precisions(device)[precision]
        # The peer is quickest with bfloat16 weights, which autocast would round anew on every pass.
        self.net = net.to(device, dtype if peer else torch.float32)
        self.x = torch.randn(rows, width, device=device, dtype=dtype).mul_(0.3).requires_grad_()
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


@cache
def contest(device, rounds, *shape):
    """Ours and then the peer's, each in its better precision: the times, the peaks and the precisions."""
    passes = [Pass(peer, *shape, device, name) for peer in (False, True) for name in precisions(device)]
    times = alternate({item: item.milliseconds for item in passes}, rounds)
    halves = passes[: len(passes) // 2], passes[len(passes) // 2 :]
    best = [min(half, key=lambda item: statistics.median(times[item])) for half in halves]
    return *map(times.get, best), *(item.megabytes() for item in best), *(item.precision for item in best)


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
    figure.suptitle("Forward and backward: batch 4,096, rank 64, 6 layers. Lower is better.")
    figure.savefig(path, dpi=110)


def table(options):
    peer = "TorchRec, or plain PyTorch where there is a norm" if has_torchrec("cpu") else "plain PyTorch"
    print(f"\nThe layer's peer is {peer}.")
    heading(
        "batch × width, rank, layers",
        "norm",
        "precisions",
        "ms",
        "peer's ms",
        "as fast",
        "MB",
        "peer's MB",
        "share",
    )
    for shape in SHAPES:
        (rows, width, rank, layers, norm), (ours, theirs, our_peak, their_peak, *used) = (
            shape,
            contest(options.device, options.rounds, *shape),
        )
        times = spread(ours, ",.1f"), spread(theirs, ",.1f"), ratio(theirs, ours)
        peaks = f"{our_peak:,.0f}", f"{their_peak:,.0f}", f"1/{their_peak / our_peak:.1f}"
        row(f"{rows:,} × {width:,}, {rank}, {layers}", norm or "none", ", ".join(used), *times, *peaks)


def main():
    options = arguments(__doc__, rounds=5, chart="")
    table(options)
    few, many = (Pass(False, 4096, 5120, 64, layers, None, options.device).megabytes() for layers in (3, 12))
    print(f"\nThe large shape takes {few:.0f} MB at 3 layers and {many:.0f} MB at 12: {many / few:.2f}×.")
    if options.chart:
        widths = [640, 1280, 2560, 5120]
        results = [contest(options.device, options.rounds, 4096, width, 64, 6, None) for width in widths]
        chart(options.chart, widths, results)


if __name__ == "__main__":
    main()
