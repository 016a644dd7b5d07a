"""Each peer at the fastest settings that we have found for it."""
