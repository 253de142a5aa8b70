"""Small sets on disk. A picture is one flat value, which identifies it in the result."""

import io
import tarfile

from PIL import Image


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def as_bytes(content):
    """An integer becomes a flat grey picture of that value."""
    if isinstance(content, int):
        return encoded(Image.new("L", (4, 4), content))
    return content.encode() if isinstance(content, str) else content


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(as_bytes(content))
    return root


def values(data):
    return data.images[:, 0, 0, 0].tolist()


def tar_of(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=tarfile.GNU_FORMAT) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(content))
            archive.addfile(member, io.BytesIO(as_bytes(content)))
    return buffer.getvalue()
