"""A headerless CSV with the label first and 2,000 numeric columns: training and explaining."""

from harness import arguments, in_scratch, lowcross
from logs import wide_table
from pyarrow import csv


def main(folder):
    options, data, model = arguments(__doc__, rows=100_000), folder / "wide.csv", folder / "model"
    csv.write_csv(wide_table(options.rows, 2000), data, csv.WriteOptions(include_header=False))
    run = lowcross("train", data, "--label", "column0", "--out", model, "--device", options.device)
    print(f"{options.rows:,} rows train in {run['wall']:.0f} s and {run['resident'] / 1e9:.1f} GB,", end=" ")
    print(f"to a test AUC of {run['test']['auc']:.3f}. The plan said {run['peak_bytes'] / 1e9:.1f} GB.")
    found = lowcross("explain", model, data)
    print(f"`explain` takes {found['wall']:.0f} s, and ranks {len(found['crosses']):,} pairs.")


if __name__ == "__main__":
    in_scratch(main)
