"""The live features as their definition reads: every row looks through all the events."""

import numpy as np

NEVER = 1e10


def seconds(frame):
    return np.array([time.timestamp() for time in frame["time"]])


def live_features(spec, events, rows, label="click"):
    """For each key's column, the statistics of each row."""
    times, clicks, (base_rate,) = seconds(events), events[label].to_numpy(), spec.base_rates
    prior = max(2, 1 / min(base_rate, 1 - base_rate))
    found = {name: [] for name in spec.key_columns}
    for time, row in zip(seconds(rows), rows.to_dict("records"), strict=True):
        known = (times <= time - spec.delay) & (times < time)
        now = min(time, times[known].max() + spec.usual_wait)
        for name, key in zip(spec.key_columns, spec.keys, strict=True):
            same = known & np.all([events[column].to_numpy() == row[column] for column in key], axis=0)
            ages, counts, lifts = now - times[same], [], []
            for half_life in (*spec.half_lives, np.inf):
                weights = 0.5 ** (ages / half_life)
                counts.append(count := max(weights.sum() - 0.01, 0))
                rate = np.average(clicks[same], weights=weights) if count else base_rate
                lifts.append((rate - base_rate) * count / (count + prior))
            since = [
                min(ages, default=NEVER),
                max(ages, default=NEVER),
                min(ages[clicks[same] == 1], default=NEVER),
            ]
            found[name].append(counts + lifts + since)
    return {name: np.array(statistics) for name, statistics in found.items()}


def showing_features(spec, events, rows):
    """The same for the showings, of which a row sees all that came before it."""
    times, columns = seconds(events), {name: [] for name in spec.shown_columns}
    for time, row in zip(seconds(rows), rows.to_dict("records"), strict=True):
        now = min(time, times[times < time].max() + spec.usual_wait)
        for name, key in zip(spec.shown_columns, spec.shown_keys, strict=True):
            same = np.all([events[column].to_numpy() == row[column] for column in key], axis=0)
            ages = now - times[same & (times < time)]
            counts = [max((0.5 ** (ages / span)).sum() - 0.01, 0) for span in spec.showing_half_lives]
            columns[name].append([*counts, min(ages, default=NEVER), max(ages, default=NEVER)])
    return {name: np.array(statistics) for name, statistics in columns.items()}
