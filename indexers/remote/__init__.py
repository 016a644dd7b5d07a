"""Object stores and web servers, through fsspec, which is imported when the first request is made."""

from indexers.remote.failures import NotFound
from indexers.remote.systems import filesystem
from indexers.remote.urls import is_url, name_of

__all__ = ["NotFound", "filesystem", "is_url", "name_of"]
