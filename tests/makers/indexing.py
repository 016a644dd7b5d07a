"""Opening sources as the tests of indexing do."""

import numpy as np

from indexers.base.arena import Arena
from indexers.contract import Options

SKIP = Options(skip_bad=True)


def records_of(indexed):
    return indexed.table.read(np.arange(len(indexed.table)), ["record"], Arena())[0]["record"].tolist()
