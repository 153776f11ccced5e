"""The .npz container: its limits are checked from its headers, before anything is unpacked."""

import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from confbound.io._files import shown

VERSIONS = (1, 2, 3)
# The arrays that each version adds. A file is written in the earliest version that holds it.
_SINCE = {"terminal": 2, "reward.period": 2, "config.reward": 2, "policy.ceiling": 2, "costs": 3}
MAX_BYTES = 2**31
_MAX_MEMBERS = 64
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# What zipfile, zlib and NumPy raise, besides ValueError, when bytes are not what they should be.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    NotImplementedError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
)

Arrays = dict[str, np.ndarray]


def write_archive(file: BinaryIO, description: Mapping[str, Any], arrays: Arrays) -> None:
    text = np.frombuffer(json.dumps(description).encode(), np.uint8)
    version = max(_SINCE.get(name, 1) for name in arrays)
    members: dict[str, Any] = {"confbound_version": np.int64(version), "description": text}
    members |= arrays
    np.savez_compressed(file, **members)


def read_archive(file: BinaryIO, max_bytes: int) -> tuple[Any, Arrays]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = _members(archive, max_bytes)
            _check_version(archive, members)
            for member in members.values():
                _check_header(archive, member)
            arrays = {name: _unpack(archive, member) for name, member in members.items()}
        del arrays["confbound_version"]
        return json.loads(arrays.pop("description", np.zeros(0)).tobytes()), arrays
    except (*_DAMAGE, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"the file is damaged, or is no .npz file ({error}).") from None


def _members(archive: zipfile.ZipFile, max_bytes: int) -> dict[str, zipfile.ZipInfo]:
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
    if (member := members.get("confbound_version")) is None:
        raise ValueError("it was not written by confbound.io.save: it has no confbound_version.")
    if _check_header(archive, member) != ():
        raise ValueError("the file is damaged: confbound_version is not one number.")
    if (version := _unpack(archive, member)) not in VERSIONS:
        raise ValueError(
            f"it has format version {version}, but this confbound reads up to version "
            f"{VERSIONS[-1]}. Upgrade confbound."
        )


def _check_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    """The array's shape. NumPy allocates what a header claims, so the claim must be true."""
    with archive.open(member) as stream:
        if (reader := _HEADER_READERS.get(npy.read_magic(stream))) is None:
            raise ValueError(
                f"the file is damaged: {shown(member.filename)} has an unknown header."
            )
        shape, _, dtype = reader(stream)
        stored = member.file_size - stream.tell()
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(
            f"{shown(member.filename)} holds {dtype}, but only plain numbers are read."
        )
    if math.prod(shape) * dtype.itemsize != stored:
        raise ValueError(
            f"the file is damaged: {shown(member.filename)} claims shape {shape} but has "
            f"{stored:,} bytes."
        )
    return shape


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        array = npy.read_array(stream, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
