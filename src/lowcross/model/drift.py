"""Noticing that a column is blank or unknown far more often than it was in training."""

import numpy as np

from lowcross.data.encoder import Encoder
from lowcross.findings import Finding

LEAST_RISE, LEAST_ROWS = 0.2, 30
_MOST_FINDINGS = 5


class Drift:
    """Pass `absent` to `Encoder.encode`, and count the rows in `rows`."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.rows = encoder, 0
        self.absent = np.zeros(len(encoder.fields))

    def findings(self) -> list[Finding]:
        """The columns that drifted most. A few rows prove nothing, so the rise must also beat chance."""
        if self.rows < LEAST_ROWS:
            return []
        shares = self.absent / self.rows
        usual = np.array([item.blank_share + item.unknown_share for item in self.encoder.fields]).clip(0, 1)
        drifted = shares - usual > np.maximum(LEAST_RISE, 4 * np.sqrt(usual * (1 - usual) / self.rows))
        order = np.argsort(usual - shares, kind="stable")
        places = {self.encoder.fields[place].column: place for place in order if drifted[place]}
        more = f" ({len(places):,} columns drifted in all)" if len(places) > _MOST_FINDINGS else ""
        return [
            Finding(
                check="drift",
                evidence=f"column {name!r} is blank or unknown in {shares[place]:.0%} of rows, where training"
                f" led to expect {usual[place]:.0%}{more}.",
                advice="Check how the column is produced, or train on newer rows with --init.",
            )
            for name, place in list(places.items())[:_MOST_FINDINGS]
        ]
