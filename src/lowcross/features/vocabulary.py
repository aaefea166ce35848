"""The vocabularies, which give each known value a code and each frequent one a row of the embedding table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.features.index import KeyIndex, number_keys, text_keys, untidy_places
from lowcross.graph import Value
from lowcross.schema.layout import EMPTY
from lowcross.tables import cells


@dataclass
class Vocabulary:
    """A field's values, most frequent first. A null among them is the blank."""

    values: pa.Array  # strings, or float32 for a number
    counts: np.ndarray  # how often training saw each
    embedded: int  # This many values have an embedding of their own. The rest share the unknown one.

    @property
    def numeric(self) -> bool:
        return bool(self.values.type != pa.string())

    def aliases(self) -> dict[str, int]:
        """For a column of nothing but true and false, the codes that 1 and 0 stand for."""
        values = self.values[:4].to_pylist()
        if not set(values) <= {"true", "false", None}:
            return {}
        return {str(int(value == "true")): code for code, value in enumerate(values, 1) if value}

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys by which values are looked up, and the code of each."""
        codes = np.arange(1, len(self.values) + 1)
        if self.numeric:
            return number_keys(self.values.to_numpy(zero_copy_only=False)), codes
        if aliases := self.aliases():
            spellings = pa.concat_arrays([self.values, pa.array(list(aliases))])
            return text_keys(spellings), np.append(codes, list(aliases.values()))
        return text_keys(self.values), codes

    def export(self, values: Value, slots: int) -> Value:
        """Look up (rows, slots) values in ONNX. A blank after the first slot only pads a short list."""
        codes: dict[Any, int] = {value: code for code, value in enumerate(self.values.to_pylist(), 1)}
        blank_codes = [codes.pop(None, 0)] + [EMPTY] * (slots - 1)
        if values.dtype is np.int64:  # These are hashes of ids.
            return values.look_up(*self.entries()).unless(values.op("Equal", 0, dtype=bool), blank_codes)
        if self.numeric:
            blank = values.is_nan()
            values = values.unless(blank | values.op("Equal", 0, dtype=bool), 0)  # -0 is 0
        else:
            blank = values.matches(cells.BLANK_PATTERN)
            truths = [word for word in ("true", "false") if word in codes]
            codes |= {case(word): codes[word] for word in truths for case in (str.title, str.upper)}
            codes |= self.aliases()
        return values.look_up(list(codes), list(codes.values())).unless(blank, blank_codes)


class VocabularyIndex:
    """Looks up values of all vocabularies in one call. A random salt sets each vocabulary's keys apart."""

    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self.salts = np.random.default_rng(0).integers(2**63, size=len(vocabularies))
        keys, codes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for vocabulary, salt in zip(vocabularies, self.salts, strict=True):
            new_keys, new_codes = vocabulary.entries()
            keys.append(new_keys ^ salt)
            codes.append(new_codes)
        self._index = KeyIndex(np.concatenate(keys), np.concatenate(codes))
        self.blank_codes = self._index.find(self.salts)  # A blank's key is 0.

    def number_codes(self, numbers: np.ndarray, salts: np.ndarray) -> np.ndarray:
        """The code of each float32 in the vocabulary whose salt comes with it."""
        return self._index.find(number_keys(numbers) ^ salts)

    def text_codes(self, text: pa.Array | np.ndarray, salts: np.ndarray) -> np.ndarray:
        """The code of each string, or hash of one, in the vocabulary whose salt comes with it."""
        if isinstance(text, np.ndarray):
            return self._index.find(text ^ salts)
        codes = self._index.find(text_keys(text) ^ salts)
        # Most ids are written the usual way, so only unknown ones that tidying might change are tried again.
        if len(missed := untidy_places(text, codes)):
            codes[missed] = self._index.find(text_keys(cells.canonical(text.take(missed))) ^ salts[missed])
        return codes
