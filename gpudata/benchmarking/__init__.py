"""`gd.bench`: whether input slows training, why, and what to change. Its docstring gives the method."""
