"""Inserts a start token before each document while the ids are read, so that one stored copy serves every model."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from llmtrain.data.binidx.reader import BinIdx

_PROBES = 4096


class WithStartTokens:
    def __init__(self, stored: BinIdx, start_ids: Sequence[int], *, may_have_them: bool) -> None:
        """With `may_have_them`, special tokens were parsed, and a document that has a start token gets no second."""
        self.stored, self.bin_path, self._ids = stored, stored.bin_path, np.array(start_ids, np.int64)
        self.origin_of, self.check_index = stored.origin_of, stored.check_index
        self._lacking_before = None
        probed = range(0, len(stored), len(stored) // _PROBES + 1)
        if may_have_them and any(stored[number][0] == start_ids[0] for number in probed):
            self._lacking_before = np.append(0, np.cumsum(stored.tokens[stored.document_starts()] != start_ids[0]))
        self.token_count = self.document_start(len(stored))

    def __len__(self) -> int:
        return len(self.stored)

    def read(self, start: int, end: int) -> np.ndarray:
        first, after = self.document_at(start), self.document_at(min(end, self.token_count) - 1) + 1
        added = self._added_before(np.arange(first, after + 1))
        starts = self.stored.document_starts(first, after)
        # Read the requested ids, and a few more on either side.
        low = max(start - added[1], starts[0])
        ids = self.stored.read(low, min(end - added[0], self.stored.document_start(after)))
        places = np.maximum(starts - low, 0).repeat(np.diff(added))
        ids = np.insert(ids, places, np.resize(self._ids, len(places)))
        return ids[start - low - added[0] : end - low - added[0]]

    def highest_id(self) -> int:
        return max(self.stored.highest_id(), int(self._ids.max()))

    def document_at(self, position: int) -> int:
        return bisect_right(range(len(self)), position, key=self.document_start) - 1

    def document_start(self, number: int) -> int:
        return self.stored.document_start(number) + int(self._added_before(np.array(number)))

    def document_starts(self) -> np.ndarray:
        return self.stored.document_starts() + self._added_before(np.arange(len(self)))

    def _added_before(self, numbers: np.ndarray) -> np.ndarray:
        return len(self._ids) * (numbers if self._lacking_before is None else self._lacking_before[numbers])
