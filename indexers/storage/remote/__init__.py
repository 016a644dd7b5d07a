"""Object stores and web servers, through fsspec, which is imported when the first request is made."""
