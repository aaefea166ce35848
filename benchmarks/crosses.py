"""Whether planted crosses are found: by effect, by weight, and by CatBoost's pair ranking."""

import numpy as np
from harness import arguments, heading, row
from peer_trees import fit_catboost
from tables import PLANTED, planted

import lowcross


def main():
    options = arguments(__doc__, seeds=10, rows=20_000)
    found, weakest, strongest = {"effect view": [], "weight view": [], "CatBoost": []}, [], []
    false_alarms = 0
    for seed in range(options.seeds):
        frame = planted(options.rows, np.random.default_rng(seed))
        model = lowcross.train(frame, label="label", seed=seed, device=options.device)
        by_effect, by_weight = model.explain(frame)["crosses"], model.explain()["crosses"]
        trees, _ = fit_catboost(frame[: -len(frame) // 10], frame[-len(frame) // 10 :], options.device)
        pairs = trees.get_feature_importance(type="Interaction")
        rankings = [[cross["fields"] for cross in crosses] for crosses in (by_effect, by_weight)]
        rankings.append([[trees.feature_names_[int(index)] for index in pair[:2]] for pair in pairs])
        for hits, ranking in zip(found.values(), rankings, strict=True):
            hits.append(len(PLANTED & {tuple(sorted(pair)) for pair in ranking[:3]}))
        weakest.append(by_effect[2]["score"])
        frame = planted(options.rows, np.random.default_rng(seed), crossed=False)
        crosses = lowcross.train(frame, label="label", seed=seed, device=options.device).explain(frame)[
            "crosses"
        ]
        false_alarms += sum(cross["strong"] for cross in crosses)
        strongest.append(crosses[0]["score"])
    heading("ranking", "seeds with all three first", "planted pairs in the top three")
    for name, hits in found.items():
        row(name, f"{hits.count(3)} of {options.seeds}", f"{sum(hits)} of {3 * options.seeds}")
    print(
        f"\nThe third pair scores {min(weakest):.2f} or more. With additive effects alone the top pair scores"
    )
    print(f"{max(strongest):.2f} or less, and {false_alarms} pairs are called strong over all seeds.")


if __name__ == "__main__":
    main()
