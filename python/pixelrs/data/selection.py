"""Which pictures of a catalogue make up a split, and with which captions and labels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from .catalogue import Catalogue
from .layouts.folders import class_folders
from .problems import warn_about
from .splits import STAND_IN, present_split, splits_by_file_name

_Value = TypeVar("_Value")


class Selection(NamedTuple):
    pictures: list[str]
    labels: Mapping[str, str]  # by picture; empty, or one for each


def splits_of(catalogue: Catalogue) -> dict[str, set[str]]:
    """Each picture's splits: as a row states, else by the file that lists it, else by its own path."""
    by_path = catalogue.folder_splits or splits_by_file_name(catalogue.pictures)
    splits = {}
    for picture in catalogue.pictures:
        stated = {catalogue.splits[picture]} if picture in catalogue.splits else catalogue.file_splits.get(picture)
        own = stated or ({by_path[picture]} if picture in by_path else set())
        # A training set may draw on val/, as Karpathy's split of COCO does, but never on test/.
        if "train" in own and (len(own) > 1 or catalogue.folder_splits.get(picture) == "test"):
            catalogue.problems.add("Images in both the training split and another", picture)
        if own:
            splits[picture] = own
    if splits and not by_path and not any("train" in own for own in splits.values()):  # only what is held out is marked
        return {picture: splits.get(picture, {"train"}) for picture in catalogue.pictures}
    return splits


def select(catalogue: Catalogue, splits: Mapping[str, set[str]], split: str) -> Selection:
    """A held-out split that lacks captions or labels gives way to the other, if that has them."""
    present = set[str]().union(*splits.values())
    pictures = [picture for picture in catalogue.pictures if picture in splits or not splits]
    for picture in catalogue.pictures if splits else ():
        if picture not in splits:
            catalogue.problems.leave_out("Images in no split", picture)
    if len(present) < 2:
        return paired(catalogue, pictures, labels_of(catalogue, pictures, pictures))

    def members(name: str) -> Selection:
        own = [picture for picture in pictures if name in splits[picture]]
        # All splits count, as one may hold a single class. Tables, though, may give each split a folder of its own.
        peers = own if catalogue.file_splits and not catalogue.folder_splits else pictures
        return Selection(own, labels_of(catalogue, own, peers))

    wanted = present_split(split, present)
    chosen = members(wanted)
    if STAND_IN.get(wanted) in present and _richness(catalogue, chosen) < (True, True):
        other = members(STAND_IN[wanted])
        if _richness(catalogue, other) > _richness(catalogue, chosen):
            warn_about(chosen.pictures, f"{STAND_IN[wanted]} stands in for {wanted}, which lacks captions or labels")
            chosen = other
    if wanted == "train":  # a model must not do without what only the held-out images have
        has_captions, has_labels = _richness(catalogue, chosen)
        if catalogue.captions and not has_captions:
            _refuse(catalogue, chosen.pictures, "caption")
        if catalogue.labels and not has_labels and not has_captions:
            _refuse(catalogue, chosen.pictures, "label")
    return paired(catalogue, *chosen)


def labels_of(catalogue: Catalogue, pictures: Sequence[str], peers: Sequence[str]) -> dict[str, str]:
    """From files that are named for them, else from the class folders of `peers`, else from other files."""
    if labels := _of(pictures, catalogue.labels):
        return labels
    folders = {}
    if catalogue.has_class_folders and pictures:
        folders = _of(pictures, class_folders(peers, catalogue.folder_splits, bool(catalogue.captions)))
    others = _of(pictures, catalogue.other_labels)
    if set(folders.values()) == {"images"}:
        folders = {}
    if others and (len(folders) < len(pictures) or _regroups(others, folders)):
        return others
    loose = [picture for picture in pictures if picture not in folders]
    if folders and loose and (2 * len(loose) >= len(pictures) or len(set(folders.values())) < 2 or catalogue.captions):
        warn_about(loose, "folder names are not used as labels, as these images are in no class folder")
        return {}
    return folders


def paired(catalogue: Catalogue, pictures: Sequence[str], labels: Mapping[str, str]) -> Selection:
    """If some pictures have a caption or a label, all need one. The others are refused, or left out."""
    if _of(pictures, catalogue.captions):
        lacking = [picture for picture in pictures if picture not in catalogue.captions]
        _refuse(catalogue, lacking, "caption", is_fatal=not catalogue.is_published)
        pictures = [picture for picture in pictures if picture in catalogue.captions or not catalogue.is_published]
    if labels:
        lacking = [picture for picture in pictures if picture not in labels]
        is_fatal = bool(_of(pictures, catalogue.labels) or _of(pictures, catalogue.other_labels))  # not from folders
        _refuse(catalogue, lacking, "label", is_fatal)
        pictures = [picture for picture in pictures if picture in labels or is_fatal]
    return Selection(list(pictures), labels)


def _of(pictures: Sequence[str], values: Mapping[str, _Value]) -> dict[str, _Value]:
    return {picture: values[picture] for picture in pictures if picture in values}


def _regroups(labels: Mapping[str, str], folders: Mapping[str, str]) -> bool:
    """Whether `labels` cover every picture, and are more than numbers for the folders."""
    pairs = {(label, folders[picture]) for picture, label in labels.items()}
    is_renaming = len(pairs) == len(set(labels.values())) == len(set(folders.values()))
    return len(labels) == len(folders) and not is_renaming


def _richness(catalogue: Catalogue, selection: Selection) -> tuple[bool, bool]:
    return any(picture in catalogue.captions for picture in selection.pictures), bool(selection.labels)


def _refuse(catalogue: Catalogue, pictures: Sequence[str], lacking: str, is_fatal: bool = True) -> None:
    report = catalogue.problems.add if is_fatal else catalogue.problems.leave_out
    for picture in pictures:
        report(f"Images without a {lacking}", picture)
