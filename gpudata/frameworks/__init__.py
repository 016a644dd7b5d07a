"""Batches for Keras, TensorFlow, PyTorch and JAX. None is imported unless it is used."""
