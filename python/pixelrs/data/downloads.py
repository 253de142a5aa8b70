"""The built-in sets that are downloaded."""

from pathlib import Path
from typing import NamedTuple

from .cache import cache_folder


class Download(NamedTuple):
    url: str  # of the folder
    md5: dict[str, str]  # by file name


DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/", {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
    ),
}


def fetch(name: str, progress: bool) -> Path:
    """The set's folder, or its only file. Downloads whatever is missing or fails its checksum."""
    import pooch  # type: ignore[import-untyped]

    url, md5 = DOWNLOADS[name]
    folder = cache_folder() / name
    for file, checksum in md5.items():
        try:
            pooch.retrieve(url + file, f"md5:{checksum}", file, folder, progressbar=progress)
        except (OSError, ValueError) as error:  # pooch raises ValueError for a wrong checksum
            cause = "its checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
            raise OSError(
                f"could not download {file} ({cause}). Put these files in {folder}, or pass the path of your own "
                f"copy in place of {name!r}:" + "".join(f"\n  {url}{each}" for each in md5)
            ) from None
    return folder if len(md5) > 1 else folder / next(iter(md5))
