"""One epoch of the default on Criteo-like logs of growing length with the same ids, under `--memory 2GB`."""

from harness import arguments, heading, in_scratch, lowcross, row
from logs import write_criteo

PHASES = ("fitting", "encoding", "training", "measuring")


def main(folder):
    options = arguments(__doc__, rows=[2_000_000, 20_000_000])
    heading("rows", *(f"{phase} (s)" for phase in PHASES), "in all (s)", "peak MB", "test AUC")
    for rows in options.rows:
        data = write_criteo(folder / "log.parquet", rows, every_id=True)
        flags = ["--memory", "2GB", "--epochs", 1, "--device", options.device, "--overwrite"]
        run = lowcross("train", data, "--label", "label", "--out", folder / "model", *flags)
        times = (f"{taken:,.0f}" for taken in (*map(run["seconds"].get, PHASES), run["wall"]))
        row(f"{rows:,}", *times, f"{run['anonymous'] / 1e6:,.0f}", f"{run['test']['auc']:.4f}")


if __name__ == "__main__":
    in_scratch(main)
