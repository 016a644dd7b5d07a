"""The release. It stands here, and not in the installation's metadata, so that a bare checkout knows it too."""

VERSION = "0.2.0"
