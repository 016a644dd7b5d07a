"""Finding the arrays of a npy or npz file."""

import functools
import struct
import zipfile

from indexers.access.files import File
from indexers.arrays.entries import Entry, Form, scan_of
from indexers.arrays.series import DEFLATE_GROWTH
from indexers.errors import DataError
from indexers.limits import EXPANDED_BYTES
from indexers.npy.header import SAVE_AGAIN, Header, PickledError, read_header
from indexers.npy.members import inflate
from indexers.table import Scan

_LOCAL_HEADER = struct.Struct("<4s22xHH")


def scan(file: File, salvage: bool) -> Scan:
    if file.read(0, 2) == b"PK":
        return _scan_archive(file)
    header = read_header(functools.partial(file.read, 0), file.path, None)
    _check_length(header, file.size, file.path, None)
    entry = Entry(_form("data", None, header, None), header.shape, header.nbytes, header.data_nbytes, 0, header.nbytes)
    return scan_of([entry])


def _form(name: str, place: str | None, header: Header, encoding: str | None) -> Form:
    return {"name": name, "place": place, "stored": header.description, "fortran": header.fortran, "encoding": encoding}


def _check_length(header: Header, found: int, path: str, place: str | None) -> None:
    if found < (expected := header.nbytes + header.data_nbytes):
        cause = f"cut short: expected {expected:,} bytes for shape {header.shape}, found {found:,}"
        raise DataError(cause, path=path, place=place, advice=SAVE_AGAIN)


def _scan_archive(file: File) -> Scan:
    try:
        with file.stream() as stream, zipfile.ZipFile(stream) as archive:
            members = {info.filename: info for info in archive.infolist() if info.filename.endswith(".npy")}
    except (zipfile.BadZipFile, ValueError, OSError, OverflowError, NotImplementedError, struct.error) as error:
        cause = f"the npz archive is cut short or damaged: its directory cannot be read ({error})"
        raise DataError(cause, path=file.path, advice=SAVE_AGAIN) from None
    entries, pickled = [], {}
    for filename, info in members.items():
        name = filename.removesuffix(".npy")
        try:
            entries.append(_scan_member(file, name, info))
        except PickledError as error:
            pickled[name] = error
    if not entries:
        advice = "Unpack it, and open what it holds."
        raise next(iter(pickled.values()), DataError("a zip archive with no npy array", path=file.path, advice=advice))
    return scan_of(entries, archive=True, pickled=list(pickled))


def _scan_member(file: File, name: str, info: zipfile.ZipInfo) -> Entry:
    place = f"member {name!r}"

    def refuse(cause: str, advice: str = SAVE_AGAIN) -> DataError:
        return DataError(cause, path=file.path, place=place, advice=advice)

    deflated = info.compress_type == zipfile.ZIP_DEFLATED
    if info.flag_bits & 1 or not (deflated or info.compress_type == zipfile.ZIP_STORED):
        cause = "it is encrypted" if info.flag_bits & 1 else f"zip method {info.compress_type} is not supported"
        raise refuse(cause, "Save it with numpy.savez or numpy.savez_compressed.")
    # The local header has extra fields of its own, so only it tells where the data starts.
    local = file.read(info.header_offset, _LOCAL_HEADER.size) if info.header_offset >= 0 else b""
    if len(local) < _LOCAL_HEADER.size or not local.startswith(b"PK\3\4"):
        raise refuse("its zip header is damaged")
    start = info.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(local)[1:])
    size = info.compress_size
    if start + size > file.size:
        raise refuse(f"cut short: expected {start + size:,} bytes, found {file.size:,}")

    if not deflated:
        header = read_header(lambda nbytes: file.read(start, min(nbytes, size)), file.path, place)
        _check_length(header, size, file.path, place)
        form = _form(name, place, header, None)
        return Entry(form, header.shape, start + header.nbytes, size - header.nbytes, start, header.nbytes, info.CRC)
    header = read_header(lambda nbytes: b"".join(inflate(file, start, size, nbytes, place)), file.path, place)
    EXPANDED_BYTES.check(header.data_nbytes, path=file.path, place=place)
    _check_length(header, min(info.file_size, size * DEFLATE_GROWTH), file.path, place)
    return Entry(_form(name, place, header, "deflate"), header.shape, start, size, start, header.nbytes, info.CRC)
