"""A run that is killed again and again, and resumed, beside an unbroken one.

Every other kill waits until a checkpoint is being written.
"""

import random
import subprocess
import time

from harness import LOWCROSS, arguments, in_scratch, lowcross
from logs import write_criteo


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, "the run ended before all kills were made: give it more --epochs"
        time.sleep(0.0005)


def main(folder):
    options, chance = arguments(__doc__, kills=20, epochs=60), random.Random(0)
    command = ["train", write_criteo(folder / "log.parquet", 70_000), "--label", "label", "--resume"]
    command += [
        "--epochs",
        options.epochs,
        "--patience",
        options.epochs,
        "--checkpoint-every",
        "0.3s",
        "--out",
    ]
    unbroken = lowcross(*command, folder / "unbroken")
    stage, torn = folder / "broken.partial" / "measured", 0

    def drafts():
        return set(stage.glob(".*"))

    def stamp():
        return [path.stat().st_mtime_ns for path in stage.glob("checkpoint.safetensors")]

    for kill in range(options.kills):
        before, left = stamp(), drafts()
        with subprocess.Popen([*LOWCROSS, *map(str, command), folder / "broken", "--quiet"]) as process:
            if kill < 2:  # while the rows are read and encoded
                time.sleep(chance.uniform(3, 5))
            else:
                wait_for(lambda before=before: stamp() != before, process)
                time.sleep(chance.uniform(0, 0.5))
                wait_for(lambda left=left, kill=kill: kill % 2 or drafts() - left, process)
            process.kill()
        torn += bool(drafts() - left)
    broken = lowcross(*command, folder / "broken")
    # The weights that are kept may date from before most kills, so every validation is compared too.
    losses = [[record["logloss"] for record in run["history"]] for run in (unbroken, broken)]
    assert losses[0] == losses[1], "the validation losses differ"
    weights = {(folder / name / "weights.safetensors").read_bytes() for name in ("unbroken", "broken")}
    assert len(weights) == 1, "the weights differ"
    print(f"After {options.kills} kills, {torn} of them inside a write, the weights are equal bit for bit.")


if __name__ == "__main__":
    in_scratch(main)
