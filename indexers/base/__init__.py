"""What every other part stands on: errors, limits, scratch memory, compiling and tasks."""
