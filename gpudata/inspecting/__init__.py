"""Looking at a dataset: its health, its statistics and a preview sheet."""
