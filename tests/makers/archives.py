"""Tar and zip archives, and the samples of WebDataset shards."""

import io
import json
import tarfile
import zipfile

import numpy as np
from astropy.io import fits

from tests.makers.batches import noise
from tests.makers.decoding import encode


def tar_of(members, format=tarfile.PAX_FORMAT, mode="w"):
    """An archive of a mapping or of pairs. None stands for a folder, and a TarInfo is added as it is."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode, format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = data if isinstance(data, tarfile.TarInfo) else tarfile.TarInfo(name)
            if isinstance(data, bytes):
                info.size = len(data)
            elif data is None:
                info.type = tarfile.DIRTYPE
            archive.addfile(info, io.BytesIO(data) if isinstance(data, bytes) else None)
    return out.getvalue()


def link(name, target, kind=tarfile.SYMTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return name, info


def zip_of(members, method=zipfile.ZIP_DEFLATED, zip64=False):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            with archive.open(name + "/" * (data is None), "w", force_zip64=zip64) as member:
                member.write(data or b"")
    return out.getvalue()


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def unpacked(folder, members):
    for name, data in members.items():
        (folder / name).mkdir(parents=True, exist_ok=True) if data is None else saved(folder / name, data)
    return folder


def picture(seed, format="JPEG", size=(24, 32)):
    return encode(noise((*size, 3), seed=seed), format)


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def fits_of(array, rice=False, **cards):
    header = fits.Header(list(cards.items()))
    hdus = [fits.PrimaryHDU(), fits.CompImageHDU(array, header)] if rice else [fits.PrimaryHDU(array, header)]
    fits.HDUList(hdus).writeto(out := io.BytesIO())
    return out.getvalue()


def samples(numbers, prefix=""):
    """The members of samples with a picture, a class and a JSON text."""
    return {
        f"{prefix}{number:04}.{suffix}": data
        for number in numbers
        for suffix, data in [
            ("jpg", picture(number)),
            ("cls", b"%d" % number),
            ("json", json.dumps({"number": number}).encode()),
        ]
    }


def same_samples(found, expected):
    assert dict(found.fields) == dict(expected.fields)
    assert len(found) == len(expected)
    for index in range(len(expected)):
        np.testing.assert_equal(found[index], expected[index])
