"""The inside of a loader: which samples make each step, making batches ahead, and keeping count of epochs."""
