"""Notices that a column is blank or unknown far more often than it was in training."""

import numpy as np

from lowcross.features.encoder import Encoded, Encoder
from lowcross.schema.findings import Finding
from lowcross.schema.layout import UNKNOWN

LEAST_RISE, LEAST_ROWS = 0.2, 30
_MOST_FINDINGS = 5


class Drift:
    """Watches the rows that are scored."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.rows = encoder, 0
        id_fields = [item for item in encoder.fields if not encoder.features[item.column].NUMERIC]
        self.fields = encoder.numeric_fields + id_fields
        self._id_slots = np.array([encoder.layout.slots(item)[0] for item in id_fields], int)
        self._absent = np.zeros(len(self.fields))

    def add(self, rows: Encoded) -> None:
        """Count the blanks and unknown values in more rows."""
        codes = rows.codes.take(self._id_slots, axis=1)
        lacking = (codes == UNKNOWN) | (codes == self.encoder.blank_codes[self._id_slots])
        self._absent += np.concatenate([np.isnan(rows.numbers).sum(axis=1), lacking.sum(axis=0)])
        self.rows += len(codes)

    def findings(self) -> list[Finding]:
        """The columns that drifted most. A few rows prove nothing, so the rise must also beat chance."""
        if self.rows < LEAST_ROWS:
            return []
        shares = self._absent / self.rows
        usual = np.array([item.blank_share + item.unknown_share for item in self.fields]).clip(0, 1)
        drifted = shares - usual > np.maximum(LEAST_RISE, 4 * np.sqrt(usual * (1 - usual) / self.rows))
        order = np.argsort(usual - shares, kind="stable")
        places = {self.fields[place].column: place for place in order if drifted[place]}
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
