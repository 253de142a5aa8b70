"""CUB's own files: `images.txt` gives each picture an id, by which others give its split, box and class."""

from ..catalogue import Catalogue, Row
from ..filenames import base, parent
from ..problems import naming

_BOXES = "bounding_boxes.txt"
_SPLITS = "train_test_split.txt"
_CLASSES = "image_class_labels.txt"


def read(catalogue: Catalogue) -> None:
    """Keeps just the pictures that `images.txt` lists."""
    companions = [name for name in catalogue.unread if base(name) in (_BOXES, _SPLITS, _CLASSES)]
    listed: set[str] = set()
    for folder in sorted({name[: -len(base(name))] for name in companions}):
        if folder + "images.txt" in catalogue.unread:
            listed |= _read_folder(catalogue, folder)
        elif folder + _BOXES in catalogue.unread:
            catalogue.problems.add("Files that need images.txt beside them", folder + _BOXES)
    if listed:
        for picture in catalogue.pictures:
            if picture not in listed:
                catalogue.problems.leave_out("Images that images.txt does not list", picture)
        catalogue.pictures = [picture for picture in catalogue.pictures if picture in listed]
        catalogue.is_published = True


def _read_folder(catalogue: Catalogue, folder: str) -> set[str]:
    paths = _by_id(catalogue, folder + "images.txt") or {}
    boxes = _by_id(catalogue, folder + _BOXES)
    splits = _by_id(catalogue, folder + _SPLITS)
    classes = _by_id(catalogue, folder + _CLASSES) or {}
    listed = set()
    for identifier, path in paths.items():
        row = Row(folder + "images.txt", None, path)
        candidates = catalogue.lookup.find(path, folder + "images")
        if not candidates:
            catalogue.without_image.append(row)
        if (picture := catalogue.only(candidates, row)) is None:
            continue
        listed.add(picture)
        if label := parent(path) or classes.get(identifier):
            catalogue.labels.setdefault(picture, label)
        if splits is not None:
            if splits.get(identifier) in ("0", "1"):
                catalogue.splits.setdefault(picture, "train" if splits[identifier] == "1" else "test")
            else:
                catalogue.problems.add(f"Images with no row 'id 1' or 'id 0' in {_SPLITS}", f"{path}, id {identifier}")
        if boxes is not None:
            try:
                left, top, width, height = map(float, boxes.get(identifier, "").split())
                catalogue.boxes[picture] = (left, top, width, height)
            except ValueError:
                kind = f"Images with no row 'id left top width height' in {_BOXES}"
                catalogue.problems.add(kind, f"{path}, id {identifier}")
    if not listed:
        catalogue.problems.add("Files that name no image of this set", folder + "images.txt")
    return listed


def _by_id(catalogue: Catalogue, name: str) -> dict[str, str] | None:
    if name not in catalogue.unread:
        return None
    catalogue.take(name)
    with naming(catalogue.tree.location / name):
        lines = (line.split(maxsplit=1) for line in catalogue.tree.text(name).splitlines())
        return {parts[0]: parts[1].strip() for parts in lines if len(parts) == 2}
