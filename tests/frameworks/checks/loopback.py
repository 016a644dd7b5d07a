"""Ranks that open no port to other machines."""

import functools
import os
import sys

import torch


def keep_groups_local(folder):
    """They meet in a file, since torch's TCP store listens on every interface whatever MASTER_ADDR says."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", MASTER_ADDR="127.0.0.1")
    os.environ["MASTER_PORT"] = "1"  # unused, but Lightning would look for a free one
    known = {name.lower(): int(os.environ[name]) for name in ("RANK", "WORLD_SIZE") if name in os.environ}
    init = functools.partial(torch.distributed.init_process_group, init_method=f"file://{folder}/group", **known)
    torch.distributed.init_process_group = init
