"""A Keras model that tells which samples it was trained on, on any back end."""

import keras
import numpy as np
from keras import ops

SLOTS = 64


class Recorder(keras.Model):
    """Its input is the samples' numbers, which it also predicts. It is not built until Keras probes the data."""

    def __init__(self):
        super().__init__()
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.log = self.add_weight(shape=(SLOTS,), initializer="zeros", trainable=False)
        self.count = self.add_weight(shape=(), initializer="zeros", dtype="int32", trainable=False)
        self.unbuilt = keras.layers.Dense(1, kernel_initializer="zeros", trainable=False)

    def call(self, ids, training=False):
        ids = ops.cast(ids, "float32")
        if training:
            places = self.count + ops.cumsum(ops.ones_like(ids, "int32")) - 1
            self.log.assign_add(ops.sum(ops.one_hot(places, SLOTS) * ids[:, None], axis=0))
            self.count.assign_add(ops.sum(ops.ones_like(ids, "int32")))
        return ids * self.scale + self.unbuilt(ids[:, None])[:, 0]


def recorder(**options):
    model = Recorder()
    model.compile(keras.optimizers.SGD(0.0), loss="mse", **options)
    return model


def seen_in_fit(model, data, callbacks=(), **options):
    """The numbers of each epoch's samples, in order."""
    epochs = []

    def begin(*_):
        model.log.assign(np.zeros(SLOTS))
        model.count.assign(0)

    def end(*_):
        epochs.append(model.log.numpy()[: model.count.numpy()].astype(int).tolist())

    own = keras.callbacks.LambdaCallback(on_epoch_begin=begin, on_epoch_end=end)
    model.fit(data, callbacks=[own, *callbacks], verbose=0, **options)
    return epochs
