"""The .npz container of a saved problem: a version, a description in JSON, and plain arrays.

`np.load` allocates whatever size a header claims. So the sizes and types are checked from the
headers before anything is unpacked, and a small damaged file cannot exhaust the memory.
"""

import json
import math
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from confbound.io._messages import shown

# Each version only added arrays to the one before, so one reader serves for all of them.
_VERSION = 3
_MAX_MEMBERS = 64
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}

Arrays = dict[str, Any]


def write_archive(file: BinaryIO, description: Mapping[str, Any], arrays: Arrays) -> None:
    """Writes the description and the arrays in the current version of the format."""
    text = np.frombuffer(json.dumps(description).encode(), np.uint8)
    np.savez_compressed(file, confbound_version=np.int64(_VERSION), description=text, **arrays)


def read_archive(file: BinaryIO, max_bytes: int) -> tuple[Any, Arrays]:
    """Reads the description and the arrays, or raises a `ValueError` that says what is wrong."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = _members(archive, max_bytes)
            _check_version(archive, members)
            for member in members.values():
                _check_header(archive, member)
            arrays = {name: _unpack(archive, member) for name, member in members.items()}
        del arrays["confbound_version"]
        return json.loads(arrays.pop("description", np.zeros(0)).tobytes()), arrays
    # Besides our own ValueErrors, damaged bytes raise anything from SyntaxError to zlib.error.
    except Exception as error:
        if type(error) is ValueError or isinstance(error, MemoryError):
            raise
        raise ValueError(f"the file is damaged, or is no .npz file ({error}).") from None


def _members(archive: zipfile.ZipFile, max_bytes: int) -> dict[str, zipfile.ZipInfo]:
    """Lists the archive's members by name, and refuses too many or too large ones."""
    listed = archive.infolist()
    if len(listed) > _MAX_MEMBERS:
        raise ValueError(f"it holds {len(listed):,} arrays, and the limit is {_MAX_MEMBERS}.")
    if (size := sum(member.file_size for member in listed)) > max_bytes:
        raise ValueError(
            f"it unpacks to {size:,} bytes, and the limit is {max_bytes:,}. If you trust the "
            "file, raise max_bytes."
        )
    members = {member.filename.removesuffix(".npy"): member for member in listed}
    if len(members) < len(listed):
        raise ValueError("the file is damaged: two arrays have the same name.")
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in listed):
        raise ValueError("the file is damaged: it is not compressed as .npz files are.")
    return members


def _check_version(archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo]) -> None:
    """Refuses a file that has no version, or one from a later release."""
    if (member := members.get("confbound_version")) is None:
        raise ValueError("it was not written by confbound.io.save: it has no confbound_version.")
    if _check_header(archive, member) != ():
        raise ValueError("the file is damaged: confbound_version is not one number.")
    if (version := _unpack(archive, member)) not in range(1, _VERSION + 1):
        raise ValueError(
            f"it has format version {version}, but this confbound reads up to version "
            f"{_VERSION}. Upgrade confbound."
        )


def _check_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    """Returns an array's shape, after checking its header against its true size."""
    name = shown(member.filename)
    with archive.open(member) as stream:
        if (reader := _HEADER_READERS.get(npy.read_magic(stream))) is None:
            raise ValueError(f"the file is damaged: {name} has an unknown header.")
        shape, _, dtype = reader(stream)
        stored = member.file_size - stream.tell()
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"{name} holds {dtype}, but only plain numbers are read.")
    if math.prod(shape) * dtype.itemsize != stored:
        raise ValueError(
            f"the file is damaged: {name} claims shape {shape} but has {stored:,} bytes."
        )
    return shape


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Reads one array, in this machine's byte order."""
    with archive.open(member) as stream:
        array = npy.read_array(stream, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
