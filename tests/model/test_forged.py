import json
import shutil

import numpy as np
import pytest
from forgery import forge, is_refused, sign
from support import rich_clicks

import lowcross

ROWS = rich_clicks(40, seed=3)


def test_a_forged_folder_is_refused_or_scores(folder, tmp_path):
    outcomes = set()
    for seed in range(60):
        forged = shutil.copytree(folder, tmp_path / str(seed))
        print(forge(forged, seed))
        outcomes.add(is_refused(forged, ROWS))
    assert outcomes == {True, False}


def test_a_label_whose_name_is_not_text_is_refused(folder):
    description = json.loads((folder / "labels.json").read_bytes())
    description["items"][0]["column"] = 0.5
    (folder / "labels.json").write_text(json.dumps(description))
    sign(folder)
    with pytest.raises(lowcross.InputError, match="labels are impossible"):
        lowcross.load(folder)


def test_a_loaded_model_no_longer_depends_on_its_files(model, folder):
    loaded = lowcross.load(folder)
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert np.array_equal(loaded.predict(ROWS), model.predict(ROWS))
    loaded.save(folder, overwrite=True)
    assert np.array_equal(lowcross.load(folder).predict(ROWS), model.predict(ROWS))
