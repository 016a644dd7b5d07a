"""The record that an index keeps of each member of an archive."""

import numpy as np

from indexers.storage.members import PLACE

# Its scan has `details` numbers from `details_at` on. A `kind` from 0 up is a place in the layout's list of kinds.
# In a WebDataset shard, it belongs to the `sample` of that number, and has the `suffix` at that place in the layout.
MEMBER = np.dtype([*PLACE, ("details_at", "<i8"), *((name, "<i4") for name in ("details", "kind", "sample", "suffix"))])
MEMBER_WORDS = MEMBER.itemsize // 8

# The other kinds. INTEGER is a member that spells one, which is its first detail.
UNSEEN, FOLDER, SIDE, UNKNOWN, DAMAGED, INTEGER = range(-6, 0)
NO_SAMPLE = -1
