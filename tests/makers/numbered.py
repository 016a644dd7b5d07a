"""Data whose samples carry their own number, and what a loader makes of it."""

import json

import numpy as np

import gpudata as gd


def numbered(count):
    return gd.arrays({"id": np.arange(count)})


def numbered_stream(count, repeatable=True):
    return gd.stream(lambda: ({"id": number} for number in range(count)), repeatable=repeatable)


def steps_of(batches):
    return [batch["id"].tolist() for batch in batches]


def ids_of(batches):
    return [number for step in steps_of(batches) for number in step]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))
