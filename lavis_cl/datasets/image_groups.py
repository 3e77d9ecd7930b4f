"""The several images of one question. From the reader to the backbone they pass for one, with one name and checksum.

List a question's several images in `image` or `images`, or use MMMU's columns `image_1`, `image_2` and so on. The
model sees them in that order, and then the text. Two groups that share one image may be in different splits.
"""

import hashlib
from collections.abc import Iterable, Sequence

from lavis_cl.datasets.records import ImageFile

MARK = b"lavis-cl images 1\n"  # opens their bytes, before a line with the files' sizes and then the files


def group_name(names: Iterable[str]) -> str:
    return " + ".join(names)


def joined(files: Sequence[bytes]) -> bytes:
    sizes = " ".join(str(len(data)) for data in files)
    return b"".join([MARK, f"{sizes}\n".encode(), *files])


def files_in(data: bytes) -> list[bytes]:
    sizes, _, rest = data.removeprefix(MARK).partition(b"\n")
    files, start = [], 0
    for size in map(int, sizes.split()):
        files.append(rest[start : start + size])
        start += size
    return files


def group_sha256(checksums: Iterable[str]) -> str:
    """It follows from the images' own checksums, in their order, so finding it takes no reading."""
    return hashlib.sha256(MARK + " ".join(checksums).encode()).hexdigest()


def sha256_of(data: bytes) -> str:
    """Of whatever stands beside a question. Damage to any byte of a group changes it too."""
    if data.startswith(MARK):
        try:
            files = files_in(data)
        except ValueError:
            files = []
        if joined(files) == data:
            return group_sha256(hashlib.sha256(file).hexdigest() for file in files)
    return hashlib.sha256(data).hexdigest()


def checksums_in(image: ImageFile) -> tuple[str, ...]:
    """One for each image that it holds."""
    return getattr(image, "members", ()) or (image.sha256,)
