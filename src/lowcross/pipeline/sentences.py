"""Turns texts into vectors with a pretrained sentence encoder, through ONNX Runtime."""

import json
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.arrays import save_arrays
from lowcross.errors import InputError, first_line, needs_extra
from lowcross.features.index import text_keys
from lowcross.files import as_path
from lowcross.progress import Progress
from lowcross.stored import Files, write_json
from lowcross.threads import thread_count

FILES = NETWORK, DESCRIPTION, VECTORS = "text-model.onnx", "text-model.json", "text-vectors.safetensors"
_MOST_TOKENS, _MOST_CHARACTERS, _BATCH_TEXTS = 128, 2000, 64
_MOST_REMEMBERED = 100_000  # texts that scoring meets, besides those of training


class SentenceEncoder:
    """It remembers the vector of each text, so that a text is encoded once.

    Args:
        description: The `tokenizer`, and whether a text's vector is that of its `first_token` or the mean.
    """

    def __init__(self, network: bytes, description: dict[str, Any], known: dict[int, np.ndarray]) -> None:
        self._network, self._description = network, description
        self._known, self._lock = known, threading.Lock()
        self._most = len(known) + _MOST_REMEMBERED

    def __reduce__(self) -> tuple[Any, ...]:
        return SentenceEncoder, (self._network, self._description, self._known.copy())  # It may grow.

    @classmethod
    def fetch(cls, name: str) -> "SentenceEncoder":
        """The model in a folder, or else the one of this name on Hugging Face."""
        network, tokenizer = (
            _file(name, *choices) for choices in (("onnx/model.onnx", "model.onnx"), ("tokenizer.json",))
        )
        if not (network and tokenizer):
            raise InputError(
                f"--text-model {name} is no folder, and no model on Hugging Face, that has onnx/model.onnx"
                " and tokenizer.json. Check the name and the connection, or try Xenova/all-MiniLM-L6-v2."
            )
        pooling = _file(name, "1_Pooling/config.json")
        first_token = bool(pooling and json.loads(pooling.read_bytes()).get("pooling_mode_cls_token"))
        return cls(
            network.read_bytes(), {"tokenizer": tokenizer.read_text("utf-8"), "first_token": first_token}, {}
        )

    def save(self, folder: Path) -> None:
        """Write the model and the vectors so far, so that scoring needs no download."""
        (folder / NETWORK).write_bytes(self._network)
        write_json(folder / DESCRIPTION, self._description)
        with self._lock:
            arrays = {
                "keys": np.fromiter(self._known, np.int64),
                "vectors": np.stack(list(self._known.values())),
            }
        save_arrays(arrays, folder / VECTORS)

    @classmethod
    def load(cls, files: Files) -> "SentenceEncoder":
        """Read what `save` wrote."""
        known = zip(files[VECTORS]["keys"].tolist(), files[VECTORS]["vectors"], strict=True)
        return cls(files[NETWORK], files[DESCRIPTION], dict(known))

    def learn(self, texts: pa.Array, progress: Progress) -> None:
        """Encode some distinct texts ahead of their use."""
        self._most += len(texts)
        self._vectors(texts, progress)

    def vectors(self, texts: pa.Array) -> np.ndarray:
        """(texts, elements), for distinct texts that are not blank. Each vector has length 1."""
        vectors = self._vectors(texts, Progress())
        return np.array(vectors, np.float32).reshape(
            -1, len(vectors[0] if vectors else next(iter(self._known.values())))
        )

    def _vectors(self, texts: pa.Array, progress: Progress) -> list[np.ndarray]:
        keys = text_keys(texts).tolist()
        with self._lock:
            new = {
                key: texts[place].as_py()[:_MOST_CHARACTERS]
                for place, key in enumerate(keys)
                if key not in self._known
            }
            waiting, encoded = (
                sorted(new, key=lambda key: len(new[key])),
                dict[int, np.ndarray](),
            )  # Like lengths need no padding.
            progress.start("Encoding text", len(waiting))
            for start in range(0, len(waiting), _BATCH_TEXTS):
                some = waiting[start : start + _BATCH_TEXTS]
                encoded |= zip(some, self._encode([new[key] for key in some]), strict=True)
                progress.advance(len(some))
            if len(self._known) < self._most:
                self._known |= encoded
            return [encoded[key] if key in encoded else self._known[key] for key in keys]

    def _encode(self, texts: list[str]) -> np.ndarray:
        tokenizer, session = self._runtime
        tokens = tokenizer.encode_batch(texts)
        mask = np.array([text.attention_mask for text in tokens], np.int64)
        given = {"input_ids": np.array([text.ids for text in tokens], np.int64), "attention_mask": mask}
        vectors = session.run(
            None, {item.name: given.get(item.name, 0 * mask) for item in session.get_inputs()}
        )[0]
        if vectors.ndim == 3:  # one for each token
            vectors = (
                vectors[:, 0] if self._description["first_token"] else np.einsum("tsi,ts->ti", vectors, mask)
            )
        return np.asarray(
            vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12), np.float16
        )

    @cached_property
    def _runtime(self) -> tuple[Any, Any]:
        with needs_extra("text"):
            import onnxruntime
            from tokenizers import Padding, Tokenizer, Truncation
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            tokenizer = Tokenizer.from_str(self._description["tokenizer"])
            session = onnxruntime.InferenceSession(self._network, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Both libraries raise plain exceptions.
            raise InputError(
                f"the text model cannot be loaded ({first_line(error)}). Give another."
            ) from None
        tokenizer.truncation, tokenizer.padding = Truncation(_MOST_TOKENS), Padding()
        return tokenizer.compile(), session


def _file(model: str, *choices: str) -> Path | None:
    """The first of these files that a folder or a model on Hugging Face has."""
    if (folder := as_path(model)).is_dir():
        return next((folder / name for name in choices if (folder / name).is_file()), None)
    with needs_extra("text"):
        from huggingface_hub import hf_hub_download
    for name in choices:
        with suppress(OSError, ValueError):
            return Path(hf_hub_download(model, name))
    return None
