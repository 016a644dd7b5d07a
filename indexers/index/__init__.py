"""From a source to a table, by way of stored indexes."""
