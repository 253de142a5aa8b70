"""pip's build backend: maturin, building for the torch that is installed and requiring that release in the wheel.

Left to itself, an isolated build would download the newest torch and link to that, whichever the user has.
"""

import base64
import hashlib
import os
import re
import site
import tomllib
import zipfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

Settings = Mapping[str, Any] | None


def supported() -> str:
    """The project's requirement on torch, such as `torch>=2.11,<2.17`."""
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    return str(next(line for line in project["dependencies"] if line.startswith("torch")))


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in version.split(".")[:2])


def usable_torch() -> metadata.Distribution | None:
    """The user's torch if it is supported, or else the isolated build's. pip hides the first from `sys.path`."""
    least, above = map(release_of, re.findall(r"[\d.]+", supported()))
    folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    users = metadata.distributions(name="torch", path=[*folders, *site.getsitepackages()])
    found = [*list(users)[:1], *metadata.distributions(name="torch")]
    return next((torch for torch in found if least <= release_of(torch.version) < above), None)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return maturin.get_requires_for_build_wheel(config_settings) + ([] if usable_torch() else [supported()])


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    version = choose_torch()
    name = maturin.build_wheel(wheel_directory, config_settings)
    require_torch(Path(wheel_directory, name), version)
    return name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    choose_torch()
    return maturin.build_editable(wheel_directory, config_settings)


def choose_torch() -> str:
    """Points the Rust build at a torch, and returns its version."""
    torch = usable_torch()
    if torch is None:
        raise RuntimeError(f"pixelrs needs {supported()}: install one, or build without --no-build-isolation")
    os.environ["PIXELRS_TORCH"] = str(torch.locate_file("torch"))
    return torch.version.partition("+")[0]


def require_torch(wheel: Path, version: str) -> None:
    """Narrows the wheel's requirement on torch to `version`."""
    with zipfile.ZipFile(wheel) as archive:
        files = {entry: archive.read(entry) for entry in archive.infolist()}
    info, record = (
        next(entry for entry in files if entry.filename.endswith(f".dist-info/{name}"))
        for name in ("METADATA", "RECORD")
    )
    files[info] = re.sub(rb"(?m)^(Requires-Dist: torch) ?[<>].*$", rb"\1==" + version.encode(), files[info])
    digest = base64.urlsafe_b64encode(hashlib.sha256(files[info]).digest()).rstrip(b"=")
    files[record] = re.sub(
        rb"(\.dist-info/METADATA),.*", rb"\1,sha256=%b,%d" % (digest, len(files[info])), files[record]
    )
    with zipfile.ZipFile(wheel, "w") as archive:
        for entry, content in files.items():
            archive.writestr(entry, content)
