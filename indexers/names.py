"""What the name of a file or folder says about it. Only content decides a format."""

import re

_SIDE_SUFFIXES = (
    *(".idx", ".tfindex", ".index", ".expanded", ".lock", ".crc", ".md5", ".sha1", ".sha256", ".log", "~"),
    *(".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".pbtxt", ".csv", ".tsv"),
    *(".txt", ".md", ".rst", ".pdf", ".html", ".py", ".pyc", ".ipynb", ".sh"),
)
_SIDE_NAMES = {
    *("readme", "license", "licence", "copying", "notice", "citation", "makefile", "md5sums", "sha256sums"),
    *("_success", "thumbs.db"),
}
_SIDE_FOLDERS = {"__macosx", "__pycache__", "lost+found", "@eadir", "gpudata-further"}
_PICTURE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|png|gif|bmp|tiff?|webp|avif|jp[2x]|j2[kc]|p[bgpn]m|qoi|dds|psd|ico|pcx|sgi|ras)$",
    re.IGNORECASE,
)


def is_side_file(name: str) -> bool:
    """Whether the name says that this lies beside data and is none itself."""
    name = name.lower()
    return name.startswith(".") or name.endswith(_SIDE_SUFFIXES) or name in _SIDE_NAMES


def is_side_folder(name: str) -> bool:
    """Whether a folder is hidden, or is one that a tool keeps for itself. A class may well be called "license"."""
    return name.startswith(".") or name.lower() in _SIDE_FOLDERS


def is_named_like_picture(path: str) -> bool:
    return _PICTURE_NAME.search(path) is not None
