"""Items that training never saw are judged by their text, their vectors and their likeness to a history."""

import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from onnx import TensorProto, helper, numpy_helper
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score
from support import LIVE, quick, roles

import lowcross
from lowcross import InputError
from lowcross.features.kinds.text import words
from lowcross.pipeline.sentences import SentenceEncoder

TOPICS = [
    ["足球", "比赛", "冠军", "球队", "教练"],
    ["股票", "银行", "利率", "基金", "投资"],
    ["电影", "导演", "明星", "票房", "演员"],
]
FILLERS = ["今天", "最新", "消息", "中国", "世界", "为何", "一个", "重要", "发布", "关于"]
WORDS = [f"{stem}{ending}" for stem in ("ball", "bank", "film") for ending in ("a", "be", "ci", "do", "el")]


def described(topic, random):
    """Each item's topic in three forms."""
    chinese = [[*random.choice(TOPICS[own], 2), *random.choice(FILLERS, 3)] for own in topic]
    return {
        "chinese": ["".join(random.permutation(parts)) for parts in chinese],
        "english": [" ".join(WORDS[5 * own + n] for n in random.integers(5, size=4)) for own in topic],
        "vector": list(random.normal(size=(3, 24))[topic] + random.normal(size=(len(topic), 24))),
    }


def feed(form, rows=5000, personal=True):
    """A log in which items pass quickly, and their table. A user likes one topic: their own, or the first."""
    random = np.random.default_rng(0)
    item, user = np.arange(rows) // 4 + random.integers(20, size=rows), random.integers(40, size=rows)
    topic = random.integers(3, size=item.max() + 1)
    click = random.random(rows) < np.where(topic[item] == user % 3 * personal, 0.7, 0.05)
    log = {
        "time": 1_700_000_000 + 100 * np.arange(rows),
        "user_id": user,
        "item_id": item,
        "click": 1 * click,
    }
    return pd.DataFrame(log), pd.DataFrame(
        {"item_id": range(len(topic)), "about": described(topic, random)[form]}
    )


def new_items(log):
    later = log[4000:]
    return later[~later["item_id"].isin(log["item_id"][:4000])]


def assert_onnx_agrees(model, rows, path):
    model.export(path)
    exported = onnxruntime.InferenceSession(path).run(None, model.onnx_inputs(rows))[0]
    np.testing.assert_allclose(exported, model.predict(rows), atol=1e-4)


@pytest.mark.parametrize(("form", "role"), [("chinese", "text"), ("english", "text"), ("vector", "vector")])
def test_a_topic_is_learned_from_a_title_or_a_vector_alone(form, role, tmp_path):
    log, items = feed(form, personal=False)
    rows = log.merge(items, how="left")[["about", "click"]]
    assert roles(rows[:4000])["about"] == role
    model, later = quick(rows[:4000], epochs=6, learning_rate=0.01), rows.loc[new_items(log).index]
    assert roc_auc_score(later["click"], model.predict(later)) > 0.82
    assert_onnx_agrees(model, later, tmp_path / "model.onnx")


@pytest.mark.parametrize("form", ["chinese", "vector"])
def test_a_new_user_is_matched_with_new_items_by_their_history(form, tmp_path):
    log, items = feed(form)
    quick(log[:4000], join=[items], epochs=6, learning_rate=0.01, out=tmp_path / "model", **LIVE)
    model, later = lowcross.load(tmp_path / "model"), new_items(log).assign(user_id=log["user_id"] + 100)
    scores = model.predict(later, replay=True)
    assert roc_auc_score(later["click"][500:], scores[500:]) > 0.75
    assert_onnx_agrees(model, new_items(log)[:50], tmp_path / "model.onnx")


def test_likeness_is_the_cosine_of_tf_idf_vectors():
    log, items = feed("english")
    random = np.random.default_rng(1)
    liked = [log["item_id"][:4000][(log["user_id"] == user) & (log["click"] == 1)] for user in range(40)]
    read = [random.choice(liked[user], 5) for user in log["user_id"]]
    rows = log.assign(read=read).drop(columns=["time", "user_id"])
    model = quick(rows[:4000], join=[items], attend="read=item_id", multi="read")
    vectors = TfidfVectorizer(binary=True).fit_transform(items["about"]).toarray()
    cosines = np.einsum("ri,rhi->rh", vectors[rows["item_id"][-50:]], vectors[np.array(read[-50:])])
    ranked = np.sort(cosines, axis=1)
    expected = np.stack([cosines.mean(axis=1), ranked[:, -1], ranked[:, -3:].mean(axis=1), cosines[:, -1]], 1)
    np.testing.assert_allclose(model.onnx_inputs(rows[-50:])["likeness(read,about)"], expected, atol=1e-5)


@pytest.mark.parametrize("form", ["english", "vector"])
def test_rounding_errors_are_no_feature(form):
    """Items that come again have a cosine of 1, and these vectors lie in a plane."""
    log, items = feed(form, 2000)
    if form == "vector":
        items["about"] = [np.tile(vector[:2], 3) for vector in items["about"]]
    model = quick(log.assign(user_id=log["user_id"] % 6), join=[items], **LIVE)
    fields = [item for item in model._trained.pipeline.encoder.fields if "about" in item.name and item.knots]
    best = next(item for item in fields if item.name == "likeness(recent_items,about).best")
    assert best.knots[-1] == 1 and min(np.diff(item.knots).min() for item in fields) > 1e-5


def test_words_in_any_script():
    texts = ["Hello, WORLD! It's 9", "北京欢迎 iPhone", "Привет — мир", "", None]
    assert [[word for word in cell or [] if word] for cell in words(pa.array(texts)).to_pylist()] == [
        ["hello", "world", "it", "s", "9"],
        ["北", "北京", "京", "京欢", "欢", "欢迎", "迎", "iphone"],
        ["привет", "мир"],
        [],
        [],
    ]


def test_a_vector_of_another_length_is_refused():
    log, items = feed("vector", 1000, personal=False)
    model = quick(log.merge(items, how="left")[["about", "click"]])
    written = model.predict([{"about": json.dumps(items["about"][0].tolist())}])
    np.testing.assert_allclose(written, model.predict(items[:1]), atol=1e-6)
    mixed = model.predict([{"about": items["about"][0].tolist()}, {"about": str(items["about"][0].tolist())}])
    np.testing.assert_allclose(mixed, written[0], atol=1e-6)
    with pytest.raises(InputError, match="is not a vector of 24 numbers"):
        model.predict([{"about": [0.5, 0.25]}])


def write_text_model(folder):
    """An encoder that knows the topic of each word, and of `football`, which no title holds."""
    vocabulary = {word: number for number, word in enumerate(["[UNK]", *WORDS, "football"])}
    table = np.eye(4, dtype=np.float32)[[3, *np.arange(15) // 5, 0]]
    inputs = [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])]
    outputs = [helper.make_tensor_value_info("vectors", TensorProto.FLOAT, ["texts", "tokens", 4])]
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["vectors"])]
    graph = helper.make_graph(nodes, "words", inputs, outputs, [numpy_helper.from_array(table, "table")])
    folder.mkdir()
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        folder / "model.onnx",
    )
    tokenizer = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    (folder / "tokenizer.json").write_text(
        json.dumps(
            {
                "version": "1.0",
                "added_tokens": [],
                "model": tokenizer,
                "pre_tokenizer": {"type": "Whitespace"},
            }
        )
    )
    return folder


def test_a_text_model_encodes_each_text_once_and_travels_with_the_model(tmp_path, monkeypatch):
    (log, items), encoded, encode = feed("english", personal=False), [], SentenceEncoder._encode
    monkeypatch.setattr(
        SentenceEncoder, "_encode", lambda self, texts: encoded.extend(texts) or encode(self, texts)
    )
    encoder = write_text_model(tmp_path / "encoder")
    quick(log[["item_id", "click"]], join=[items], text_model=str(encoder), epochs=6, out=tmp_path / "model")
    assert sorted(encoded) == sorted(set(items["about"]))
    encoder.rename(tmp_path / "gone")
    model, rows = (
        lowcross.load(tmp_path / "model"),
        [{"item_id": -1, "about": text} for text in ("football", "unheard")],
    )
    football, unheard = model.predict(rows)
    assert football > 1.3 * unheard
    assert_onnx_agrees(model, items[:50], tmp_path / "model.onnx")


def test_plan_suggests_a_text_model_and_a_wrong_one_is_refused(run, tmp_path):
    log, items = feed("english", 1000)
    log.merge(items).to_csv("log.csv", index=False)
    assert "--text-model" in run("plan", "log.csv", "--label", "click").out
    (tmp_path / "empty").mkdir()
    refused = run("train", "log.csv", "--label", "click", "--text-model", "empty", "--out", "model")
    assert refused.status == 2 and "tokenizer.json" in refused.err


def test_no_later_version_of_an_item_changes_a_likeness_or_a_filter(tmp_path):
    log, items = feed("english")
    log["time"] = pd.to_datetime(log["time"], unit="s")
    items = items.assign(shelf=items["item_id"] % 2, valid_from=pd.Timestamp("2020-01-01"))
    later = items.assign(about=items["about"][::-1].values, shelf=2, valid_from=pd.Timestamp("2100-01-01"))
    quick(log[:4000], join=[items], out=tmp_path / "model", **LIVE)
    old, new = (lowcross.load(tmp_path / "model", join=[x]) for x in (items, pd.concat([items, later])))
    rows = log[4000:4100]
    assert any(name.startswith("likeness") for name in old.onnx_inputs(rows))
    np.testing.assert_allclose(new.predict(rows), old.predict(rows), atol=1e-6)
    lists = new.recommend(rows[["time", "user_id"]][:1], where={"shelf": 1})
    assert len(lists["item_id"]) == 10 and all(item % 2 for item in np.asarray(lists["item_id"]))
