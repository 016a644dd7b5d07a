"""`gd.bench`: whether input slows training, why, and what to change. docs/bottlenecks.md gives the method."""
