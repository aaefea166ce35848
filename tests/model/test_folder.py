import json
import pickle
import shutil

import numpy as np
import pytest
from forgery import FILES, sign
from hypothesis import given
from hypothesis import strategies as st
from support import clicks, python, quick, rich_clicks

import lowcross
from lowcross import InputError
from lowcross.model import folder as folders
from lowcross.schema.settings import MODELS, OPTIONS

ROWS = rich_clicks(100, seed=3)
# A value other than the default for every setting.
CHANGES = [
    {
        "label": "CLICK",
        "positive": "0",
        "categorical": "visits",
        "numeric": "user_id",
        "multi": "colour",
        "drop": "item",
    },
    {
        "share": "history=item",
        "weight": "user_id",
        "negative_rate": 0.5,
        "group": "colour",
        "time": "shown",
        "period": "30d",
    },
    {
        "split": "6:2:2",
        "encoding": "latin-1",
        "skip_bad_rows": True,
        "refit": True,
        "seed": 5,
        "threads": 1,
        "memory": "3GB",
        "checkpoint_every": "1s",
    },
    {"user": "user_id", "item": "item", "time": "shown", "delay": "1h", "history": 2, "live_memory": "9MB"},
    {"attend": "history=item", "features": "history,item,price"},
    {"value_label": "visits", "position": "colour", "blend": "click=2,visits=1", "focus": "visits"},
    {"given": "bought=click", "label": "click,bought"},
    {"text": "colour", "request_features": False},
    {"preset": "dcn42"},
    {"preset": "dcn42-prose", "arrangement": "cross-first"},
    {
        "rank": "sqrt",
        "cross_layers": 4,
        "norm": "layer",
        "embedding_size": 3,
        "tower": "8,4",
        "dropout": 0.5,
        "numbers": "scaled",
    },
    {
        "rank": "full",
        "counters": False,
        "epochs": 1,
        "batch_size": 50,
        "accumulate": 2,
        "learning_rate": 0.01,
        "precision": "bf16",
    },
    {
        "separator": "|",
        "max_length": 2,
        "date_order": "dmy",
        "max_missing": 0.2,
        "min_count": 9,
        "max_values": 12,
        "pairs": 3,
    },
    {
        "scaling": "minmax",
        "arrangement": "tower-first",
        "input_norm": True,
        "norm": "batch",
        "batch_norm_after": True,
    },
    {
        "arrangement": "cross-only",
        "cross_dropout": 0.2,
        "identity_start": False,
        "init_scale": 0.5,
        "embedding_init": 0.1,
        "curve_scale": 0.5,
        "whiten": 0.01,
        "device": "cpu",
        "precision": "fp16",
    },
    {
        "tower_norm": True,
        "optimiser": "dense",
        "weight_decay": 0.1,
        "id_dropout": 0,
        "average": 0,
        "warmup": 3,
        "clip": 1,
    },
    {"embedding_rate": 0.1, "embedding_decay": 5, "monitor": "auc", "patience": 1, "validations": 3},
    {"request": "item", "trust": "price", "timezone": "Asia/Shanghai"},
    *({"model": name} for name in MODELS),
]


def test_the_changes_cover_every_setting():
    assert {name for change in CHANGES for name in change} == set(OPTIONS) - {"text_model"}  # test_content.py


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: "{}={}".format(*next(iter(change.items()))))
def test_every_option_survives_saving_and_one_row_scores_as_among_many(change, tmp_path):
    frame = rich_clicks(300)
    model = quick(
        frame.assign(bought=frame["click"] * (frame["item"] % 2)) if "given" in change else frame, **change
    )
    model.save(tmp_path / "model")
    loaded, scores = lowcross.load(tmp_path / "model"), model.predict(ROWS)
    assert loaded.settings == model.settings
    assert all(
        loaded.settings[name] == OPTIONS[name].metadata["parse"](change[name])
        for name in change.keys() - {"label"}
    )
    assert np.array_equal(loaded.predict(ROWS), scores) and np.ptp(scores) > 0
    assert loaded.predict(ROWS[7:8])[0] == pytest.approx(scores[7], abs=1e-6)


def test_a_moved_folder_scores_the_same_in_a_new_process_without_unpickling(model, folder, tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    code = """if True:
        import sys, lowcross.api.model
        unpickled = []
        sys.addaudithook(lambda event, what: event == "pickle.find_class" and unpickled.append(what[0]))
        print(lowcross.load("moved").predict("rows.csv").tolist())
        assert not [name for name in unpickled if name.startswith(("torch", "lowcross", "pyarrow"))]
    """  # Numba unpickles its own cache of compiled kernels
    folder.rename(tmp_path / "moved")
    assert json.loads(python("-c", code, cwd=tmp_path)) == model.predict(ROWS).tolist()
    assert {path.suffix for path in (tmp_path / "moved").iterdir()} == {
        ".json",
        ".safetensors",
        ".toml",
        ".html",
    }


def test_a_model_can_be_pickled(model):
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(ROWS), model.predict(ROWS))


def test_its_config_file_trains_the_same_model(tmp_path):
    first = quick(clicks(), out=tmp_path / "model", seed=3)
    again = lowcross.train(clicks(), config=tmp_path / "model/config.toml", device="cpu", precision="fp32")
    assert np.array_equal(again.predict(ROWS), first.predict(ROWS))


@pytest.fixture(scope="module")
def copy_of(model, tmp_path_factory):
    model.save(original := tmp_path_factory.mktemp("original") / "model")
    return lambda: shutil.copytree(original, tmp_path_factory.mktemp("copy") / "model")


@given(st.sampled_from(FILES), st.sampled_from(["cut", "flip", "delete"]), st.floats(0, 0.999))
def test_any_damage_is_a_clear_error(copy_of, name, damage, place):
    path = copy_of() / name
    content = bytearray(path.read_bytes())
    at = int(place * len(content))
    content[at] ^= 1
    path.unlink() if damage == "delete" else path.write_bytes(content[:at] if damage == "cut" else content)
    with pytest.raises(InputError, match=name):
        lowcross.load(path.parent)


def test_huge_sizes_links_and_newer_formats_are_refused(copy_of):
    huge, linked, newer = copy_of(), copy_of(), copy_of()
    settings = json.loads((huge / "settings.json").read_text())
    (huge / "settings.json").write_text(json.dumps(settings | {"tower": [16384] * 40}))
    sign(huge)
    (linked / folders.WEIGHTS).unlink()
    (linked / folders.WEIGHTS).symlink_to(newer / folders.WEIGHTS)
    (newer / folders.MANIFEST).write_text(json.dumps({"format": folders.FORMAT + 1}))
    for place, message in (
        (huge, "damaged"),
        (linked, "link out of the folder"),
        (newer, "Upgrade lowcross"),
    ):
        with pytest.raises(InputError, match=message):
            lowcross.load(place)


def test_overwriting_needs_consent_and_keeps_the_users_own_files(model, folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        model.save(folder)
    quick(clicks()).save(folder, overwrite=True)
    assert (folder / "notes.txt").read_text() == "mine" and len(lowcross.load(folder).columns) == 3
    with pytest.raises(InputError, match="not a model folder"):
        model.save(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_failed_save_harms_nothing(model, folder, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folders, "save_arrays", full_disk)
    with pytest.raises(OSError, match="No space"):
        quick(clicks()).save(folder, overwrite=True)
    assert lowcross.load(folder).columns == model.columns and [path.name for path in tmp_path.iterdir()] == [
        "model"
    ]
