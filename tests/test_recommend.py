"""From a log of positives to lists, in Python, on the command line and in the server."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from serving.clients import Server
from sklearn.metrics import ndcg_score
from support import news, records

import lowcross
from lowcross import synthetic
from lowcross.cli import main
from lowcross.errors import InputError
from lowcross.live.memory import LiveMemory
from lowcross.live.state import LiveState
from lowcross.pipeline import in_order
from lowcross.pipeline.side_tables import SideTable
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher
from lowcross.training import run

PURCHASES, ITEMS = (table.to_pandas() for table in synthetic.shop(6000))
PURCHASES = PURCHASES.query("user_id < 125")[:1400].reset_index(drop=True)
OLD, NEW = PURCHASES[:1300], PURCHASES[1300:]
OPTIONS = {"time": "time", "user": "user_id", "item": "item_id", "epochs": 2, "tower": (16,), "threads": 1}
CATEGORY, TAGS = (dict(zip(ITEMS["item_id"], ITEMS[name], strict=True)) for name in ("category", "tags"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("shop") / "model"
    lowcross.train(OLD, join=ITEMS, out=out, **OPTIONS | {"epochs": 3, "drop": "user_id,item_id"})
    return out


@pytest.fixture(scope="module")
def model(folder):
    return lowcross.load(folder, threads=1)


def lists_of(model, data=None, **wishes):
    return pd.DataFrame(model.recommend(data, **wishes))


def server(folder, tmp_path, explore=0.0):
    app = create_app(Watcher(folder, events=str(tmp_path / "events.sqlite")), "token", explore)
    client = TestClient(app, headers={"Authorization": "Bearer token"})

    def post(route, status=200, **body):
        answer = client.post(route, json=body)
        assert answer.status_code == status, answer.text
        return answer.json()

    return post


def ids(answer):
    return [item["item_id"] for item in answer["items"]]


def test_every_known_user_gets_a_full_list_of_what_they_have_not_taken(model):
    lists = lists_of(model, top_k=5)
    assert list(lists) == ["user_id", "rank", "item_id", "score"]
    assert lists["user_id"].tolist() == np.unique(OLD["user_id"]).repeat(5).tolist()
    assert lists["rank"].tolist() == [1, 2, 3, 4, 5] * OLD["user_id"].nunique()
    assert (lists.groupby("user_id")["score"].diff().dropna() <= 0).all()
    assert lists.merge(OLD).empty
    assert not lists_of(model, top_k=60, repeats=True).merge(OLD).empty


def test_the_figures_are_those_of_the_replayed_lists_and_beat_popularity(model):
    lists, metrics, gains = lists_of(model, NEW, replay=True), model.evaluate(NEW), []
    for (_, user), listed in lists.groupby(["time", "user_id"]):
        scores = ITEMS["item_id"].map(dict(zip(listed["item_id"], 1 / listed["rank"], strict=True))).fillna(0)
        moment = pd.Timestamp(listed["time"].iloc[0], tz="UTC")
        taken = NEW[(NEW["user_id"] == user) & (NEW["time"] == moment)]["item_id"]
        gains.append(ndcg_score([ITEMS["item_id"].isin(taken)], [scores], k=10))
    assert metrics["ndcg"] == pytest.approx(np.mean(gains))
    assert metrics["coverage"] == pytest.approx(lists["item_id"].nunique() / len(ITEMS))
    assert metrics["ndcg"] > metrics["baselines"]["popularity"]["ndcg"]


def test_later_events_change_no_earlier_list(model, monkeypatch):
    lists = lists_of(model, NEW, replay=True)
    changed = NEW.assign(item_id=NEW["item_id"].where(np.arange(100) < 50, "item3"))
    monkeypatch.setattr(in_order, "WINDOW_ROWS", 30)  # Neither do the rows' order and the windows' size.
    others = lists_of(model, changed.sample(frac=1, random_state=0), replay=True)
    pd.testing.assert_frame_equal(others[:510], lists[:510], atol=1e-6)  # The 51st does not see itself.
    assert not others[510:]["item_id"].equals(lists[510:]["item_id"])


def test_a_replay_does_not_see_the_later_events_that_the_model_holds(model, folder):
    later = lowcross.load(folder, threads=1)
    assert later.observe(NEW)["new"] == 100
    pd.testing.assert_frame_equal(lists_of(later, NEW, replay=True), lists_of(model, NEW, replay=True))


def test_filters_exclusions_and_caps_still_give_a_full_list(model, caplog):
    user = {"user_id": ["somebody new"]}
    everything = lists_of(model, user, top_k=1000)["item_id"].tolist()
    assert sorted(everything) == sorted(ITEMS["item_id"])
    on_sale = [item for item in everything[2:] if "sale" in TAGS[item].split("|")]
    lists = lists_of(model, user, top_k=8, where={"tags": ["sale"]}, exclude=everything[:2])
    assert lists["item_id"].tolist() == on_sale[:8]
    firsts = pd.Series(everything).groupby(pd.Series(everything).map(CATEGORY)).head(2)
    assert (
        lists_of(model, user, top_k=12, at_most={"category": 2})["item_id"].tolist() == firsts[:12].tolist()
    )
    assert "empty" not in caplog.text
    assert lists_of(model, user, where={"category": ["no such"]}).empty
    assert "1 of 1 lists are empty: no item has a 'category' that was asked for" in caplog.text


def test_a_filter_reaches_items_that_no_source_would_give(model, folder):
    more = pd.DataFrame({"item_id": [f"new{number}" for number in range(3000)], "category": "food"})
    more = more.assign(tags="eco", price=5.0)
    more.loc[1000:1011, "category"] = "rare"
    larger = lowcross.load(folder, join=pd.concat([ITEMS, more]), threads=1)
    lists = lists_of(larger, {"user_id": [1]}, top_k=12, where={"category": "rare"})
    assert set(lists["item_id"]) == set(more["item_id"][1000:1012])
    assert len(lists_of(larger, {"user_id": [1]}, top_k=9, at_most={"category": 1})) == 9


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"where": {"categry": ["food"]}}, "no column 'categry'.*'category'"),
        ({"at_most": {"category": 0}}, "whole number"),
        ({"top_k": 1001}, "from 1 to 1,000"),
        ({"exclude": [[1]]}, "lists of strings or numbers"),
        ({"replay": True}, "needs the log"),
    ],
)
def test_a_bad_wish_is_refused(model, wishes, message):
    with pytest.raises(InputError, match=message):
        model.recommend(**wishes)


def test_the_command_writes_lists_with_reasons_and_gates(folder, model, tmp_path, capsys):
    NEW[:3].to_csv(log := tmp_path / "new.csv", index=False)
    flags = ["--top-k", "2", "--reasons", "1", "--where", "category=food,books", "--replay"]
    assert main(["recommend", str(folder), str(log), *flags, "--out", str(tmp_path / "lists.csv")]) == 0
    written = pd.read_csv(tmp_path / "lists.csv")
    assert list(written) == ["time", "user_id", "rank", "item_id", "score", "reason_1", "reason_1_effect"]
    expected = lists_of(model, NEW[:3], replay=True, top_k=2, where={"category": ["food", "books"]})
    assert written["item_id"].tolist() == expected["item_id"].tolist()
    capsys.readouterr()
    assert (
        main(["evaluate", str(folder), str(log), "--baseline", str(folder), "--require", "better", "--json"])
        == 1
    )
    assert json.loads(capsys.readouterr().out)["baseline"]["ndcg_difference"] == 0
    assert "A few real lists" in (folder / "report.html").read_text(encoding="utf-8")


def test_a_label_that_was_not_named_is_not_taken_for_positives():
    with pytest.raises(InputError, match="Pass --label click or, if every row is one, --drop click"):
        lowcross.plan(news()[0], **OPTIONS)


def test_nor_is_one_whose_first_chunk_has_only_clicks_or_only_misses(tmp_path):
    for ascending in (True, False):
        log = news()[0].sort_values("click", ascending=ascending)
        for number, part in enumerate((log[:100], log[100:])):
            part.to_csv(tmp_path / f"{number}.csv", index=False)
        with pytest.raises(InputError, match="Pass --label click"):
            lowcross.plan(tmp_path, **OPTIONS)


def test_random_items_get_the_figures_of_chance():
    random = np.random.default_rng(0)
    log = PURCHASES.assign(user_id=random.integers(2000, size=1400), item_id=random.integers(100, size=1400))
    test = lowcross.train(log, split="4:1:5", **OPTIONS).report["test"]
    chance = (1 / np.log2(np.arange(2, 12))).sum() / 100
    assert test["ndcg"] == pytest.approx(chance, abs=0.02) and test["recall"] == pytest.approx(0.1, abs=0.04)


def test_a_baseline_that_does_better_is_served_and_people_return_where_they_do():
    log = PURCHASES[:500].assign(user_id=np.arange(500) % 25, item_id=np.arange(500) % 25 + 100)
    model = lowcross.train(log, **OPTIONS | {"learning_rate": 1e-9})
    assert model.report["ranker"] == "history" and model.report["test"]["ndcg"] == 1
    assert "baseline" in [item["check"] for item in model.report["findings"]]
    assert model.recommend(top_k=1)["item_id"].tolist() == list(range(100, 125))


def test_a_warm_start_keeps_the_events_and_is_set_beside_the_earlier_model(model):
    successor = lowcross.train(NEW, init=model, epochs=1)
    assert lists_of(successor, top_k=20).merge(PURCHASES).empty
    assert successor.report["test"]["baseline"]["ndcg"] == pytest.approx(
        later_ndcg := lowcross.Model(model._trained, successor._live).evaluate(NEW[-10:])["ndcg"]
    )
    assert later_ndcg > 0


def test_the_server_gives_the_lists_of_a_replay(folder, model, tmp_path):
    post, expected, sent = server(folder, tmp_path), lists_of(model, NEW[:20], replay=True), 0
    for number, row in enumerate(records(NEW[:20])):
        known = (NEW["time"] <= NEW["time"].iloc[number] - pd.Timedelta(seconds=60)).sum()
        post("/events", rows=records(NEW[sent:known]))
        answer, sent = post("/recommend", context={"user_id": row["user_id"], "time": row["time"]}), known
        listed = expected[10 * number :][:10]
        assert ids(answer) == listed["item_id"].tolist()
        np.testing.assert_allclose([item["score"] for item in answer["items"]], listed["score"], rtol=1e-4)
    ranked = post("/rank", context=row, candidates=[{"item_id": item} for item in ids(answer)])["ranking"]
    assert [item["index"] for item in ranked] == list(range(10))
    assert "no item has a 'tags'" in post("/recommend", context=row, where={"tags": ["no such"]})["detail"]
    assert "'where'" in post("/recommend", 422, context=row, wher={})["detail"]
    assert "'user_id' is missing" in post("/recommend", 422, context={})["detail"]


def test_what_was_just_taken_leaves_the_list_and_new_items_are_explored(folder, tmp_path):
    post, context = server(folder, tmp_path, explore=0.3), {"user_id": 1}
    post("/items", rows=[{"item_id": "fresh", "category": "rare", "tags": "new", "price": 3}])
    answer = post("/recommend", context=context, record=True, top_k=3)
    post("/events", rows=[{"request": answer["request"], "item_id": ids(answer)[0]}])
    assert ids(answer)[0] not in ids(post("/recommend", context=context, top_k=100))
    assert ids(post("/recommend", context={"user_id": 2}, where={"category": ["rare"]})) == ["fresh"]
    wishes = {"top_k": 8, "at_most": {"category": 1}, "exclude": ["item59"], "record": True}
    shown = [post("/recommend", context={"user_id": "new"}, **wishes) for _ in range(15)]
    for answer in shown:
        assert len({CATEGORY.get(item) for item in ids(answer)}) == 8 and "item59" not in ids(answer)
    explored = [item["item_id"] for answer in shown for item in answer["items"] if item.get("explored")]
    assert OLD["item_id"].value_counts().reindex(explored).fillna(0).median() < 5


def test_a_new_item_that_is_taken_when_shown_earns_a_place_and_survives_a_restart(folder, tmp_path):
    post, start = server(folder, tmp_path, explore=1e-9), OLD["time"].max()
    post("/items", rows=[{"item_id": name, "category": "rare"} for name in ("good", "bad")])

    def shown(number, **wishes):
        context = {"user_id": f"u{number}", "time": str(start + pd.Timedelta(minutes=2 * number))}
        return post("/recommend", context=context, record=True, **wishes)

    for number in range(8):
        shown(number)
        request = shown(number, where={"category": ["rare"]})["request"]
        post("/events", rows=[{"request": request, "item_id": "good"}] * (number % 2))
    listed = ids(shown(9))
    assert "good" in listed and "bad" not in listed
    post = server(folder, tmp_path, explore=1e-9)
    assert ids(shown(9)) == listed


def test_a_stopped_run_resumes_to_the_same_lists(tmp_path, monkeypatch):
    log = pd.concat([OLD[:400], OLD[:1].assign(time=pd.Timestamp("2099-01-01", tz="UTC"))])
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(run, "measure", lambda *_: 1 / 0)
        lowcross.train(log, out=tmp_path / "model", **OPTIONS)
    resumed = lowcross.train(log, out=tmp_path / "model", resume=True, **OPTIONS)
    pd.testing.assert_frame_equal(lists_of(resumed), lists_of(lowcross.train(log, **OPTIONS)))
    assert resumed._live.state.catalogue.newest == OLD["time"][399].timestamp()  # and not the stray date


def test_a_model_of_a_labelled_log_recommends_what_it_would_rank_first(live_folder):
    model, (events, (_, items)) = lowcross.load(live_folder, threads=1), news()
    context = {"time": events["time"][5100], "user_id": events["user_id"][5100]}
    lists = lists_of(model, [context], repeats=True, top_k=5)
    candidates = items[["item_id"]].assign(**context, request_id=1)
    np.testing.assert_allclose(lists["score"], np.sort(model.predict(candidates))[::-1][:5], rtol=1e-4)
    clicked = events[:5000].query("click == 1")[["user_id", "item_id"]]
    assert lists_of(model, clicked[-20:], repeats=False).merge(clicked).empty
    replayed = lists_of(model, events[5000:5050], replay=True, repeats=True, top_k=5)
    first = lists_of(model, events[5000:5001], repeats=True, top_k=5)
    assert len(replayed) == 50 and replayed["item_id"][:5].tolist() == first["item_id"].tolist()


def test_a_model_needs_a_catalogue(model):
    with pytest.raises(InputError, match="--user and --item"):
        lowcross.Model(model._trained).recommend()
    table = model._trained.pipeline.tables[0]
    table = SideTable(
        table.name, table.key, table.ids[:0], {name: cells[:0] for name, cells in table.columns.items()}
    )
    bare = replace(model._trained, pipeline=replace(model._trained.pipeline, tables=(table,)))
    empty = LiveMemory(LiveState(model._live.spec), None)
    with pytest.raises(InputError, match="catalogue is empty"):
        lowcross.Model(bare, empty).recommend({"user_id": [1]})


def test_the_gate_is_not_passed_on_rows_that_the_model_trained_on(model):
    weak = lowcross.train(OLD[:300], **OPTIONS | {"epochs": 1})
    seen = model.evaluate(OLD[300:], baseline=weak)
    assert [finding["check"] for finding in seen["findings"]] == ["seen-rows", "unfair-baseline"]
    assert seen["verdict"] != "better"
    assert not model.evaluate(NEW)["findings"]


def test_a_baseline_is_given_the_events_of_its_successor(folder):
    newer, half = lowcross.load(folder), len(NEW) // 2
    newer.observe(NEW[:half])
    result = newer.evaluate(NEW[half:], baseline=folder)
    assert result["baseline"]["ndcg_difference"] == 0 and result["verdict"] == "unclear"


@pytest.mark.parametrize("flags", [[True, False], [1, 0]])
def test_one_is_true_in_a_filter(flags):
    items = ITEMS.assign(in_stock=np.resize(flags, len(ITEMS)))
    model = lowcross.train(OLD[:300], join=items, **OPTIONS | {"epochs": 1})
    for wanted in (1, True, "true"):
        listed = lists_of(model, {"user_id": [1]}, where={"in_stock": wanted})["item_id"]
        assert len(listed) == 10 and set(listed) <= set(items["item_id"][::2])


def test_a_few_users_give_no_verdict(model):
    weak = lowcross.train(OLD[:300], **OPTIONS | {"epochs": 1})
    results = [model.evaluate(NEW[row : row + 1], baseline=weak) for row in range(8)]
    assert any(result["baseline"]["ndcg_difference"] for result in results)
    assert {result["verdict"] for result in results} == {"unclear"}


def test_a_non_click_is_not_taken_for_a_positive(folder, tmp_path):
    server = Server(folder, str(tmp_path / "events.sqlite"))
    row = {"user_id": 1, "item_id": ITEMS["item_id"][0], "click": 0}
    assert "Send only what users took" in server.post("/events", 422, rows=[row])["detail"]
