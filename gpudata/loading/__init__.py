"""The inside of a loader: which samples make a step, making it ahead of need, and where an epoch stands."""
