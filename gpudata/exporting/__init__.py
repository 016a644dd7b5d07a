"""`gd.export`: a plan, then a task for each part, then a manifest."""
