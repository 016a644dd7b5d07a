"""What tar and zip share: the index of an archive's members, and the scans of what those hold."""
