"""Two ranks beside one process, with the defaults; what they send; and the loss of a worker.

With `--network namespaces`, which needs root and iproute2, each rank gets a network namespace of its own.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from harness import arguments, in_scratch, lowcross, output, parts


@contextmanager
def hosts(network):
    """For each rank, what its command starts with; and the first one's address."""
    if network != "namespaces":
        yield [["env", "GLOO_SOCKET_IFNAME=lo"]] * 2, "127.0.0.1"
        return
    names = [f"lowcross-{os.getpid()}-{rank}" for rank in range(2)]
    try:
        for name in names:
            output("ip", "netns", "add", name)
        output("ip", "-n", names[0], *"link add wire type veth peer name wire netns".split(), names[1])
        for number, name in enumerate(names, 1):
            for words in (f"address add 10.0.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                output("ip", "-n", name, *words.split())
        yield [["ip", "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=wire"] for name in names], "10.0.0.1"
    finally:
        for name in names:
            output("ip", "netns", "delete", name)


def start(prefixes, address, words):
    """One `torchrun` for each host."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={address}"]
    return [
        subprocess.Popen(
            [
                *prefix,
                "OMP_NUM_THREADS=1",
                *launcher,
                f"--node-rank={rank}",
                "-m",
                "lowcross",
                *map(str, words),
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for rank, prefix in enumerate(prefixes)
    ]


def finish(launchers):
    printed = [launcher.communicate()[0] for launcher in launchers]
    assert not any(launcher.returncode for launcher in launchers), "a rank failed"
    return json.loads(printed[0])


def main(folder):
    options = arguments(__doc__, set=Path, network="loopback")
    data, valid, test = parts(options.set)
    command = [
        "train",
        data,
        "--valid",
        valid,
        "--test",
        test,
        "--label",
        "label",
        "--device",
        options.device,
    ]
    alone = lowcross(*command, "--out", folder / "one")
    with hosts(options.network) as (prefixes, address):
        team = finish(start(prefixes, address, [*command, "--json", "--out", folder / "two"]))
        print(f"{team['training_rows']:,} rows. Test AUC {alone['test']['auc']:.4f} in one process,", end=" ")
        print(f"and {team['test']['auc']:.4f} in {team['processes']}.")
        sent, dense = team["bytes_sent_a_step"] / 1e6, 4 * team["parameters"] / 1e6
        print(f"A rank contributes {sent:.2f} MB a step; to a dense all-reduce it would be {dense:.2f} MB.")

        command += ["--json", "--out", folder / "lost", "--resume"]
        launchers = start(prefixes, address, command)
        while not (folder / "lost.partial/measured/checkpoint.safetensors").exists():
            assert launchers[0].poll() is None, "a rank failed"
            time.sleep(0.1)
        worker = Path(f"/proc/{launchers[1].pid}/task/{launchers[1].pid}/children").read_text().split()[0]
        os.kill(int(worker), 9)
        killed = time.perf_counter()
        assert all(launcher.wait() for launcher in launchers)
        print(f"With a worker killed, the job ends in {time.perf_counter() - killed:.0f} s.", end=" ")
        print(f"Started again, it reaches {finish(start(prefixes, address, command))['test']['auc']:.4f}.")


if __name__ == "__main__":
    in_scratch(main)
