"""Sets of picture files, from the catalogue to the arrays."""

from collections.abc import Sequence

from . import layouts, pixels, unread
from .annotations import as_captions, labels_from_text, tidy
from .catalogue import NO_IMAGE, Catalogue
from .decode import decode_all
from .filenames import suffix
from .form import Form
from .layouts import stackgan
from .problems import some, warn_about
from .record import Array, Data, Reading
from .selection import Selection, labels_of, paired, select, splits_of
from .tree import Tree


def picture_names(tree: Tree) -> list[str]:
    return [name for name in tree.names if suffix(name) in pixels.SUFFIXES]


def read_pictures(tree: Tree, split: str, form: Form, progress: bool, order: Sequence[str] = ()) -> Reading:
    """`order` lists the pictures, where the user has."""
    if index := stackgan.read_index(tree, split):
        return _read_indexed(tree, index, form, progress)
    catalogue = Catalogue(tree, order or picture_names(tree))
    layouts.annotate(catalogue)
    _report_rows(catalogue)
    splits = splits_of(catalogue)
    selection = select(catalogue, splits, split)
    unread.check_beside_pictures(catalogue, _lacking(catalogue, selection, has_splits=bool(splits)))
    reading = _decoded(catalogue, selection, form, (split if splits else None, tuple(order)), progress)
    chosen = set(selection.pictures)
    warn_about([name for name in order if name in splits and name not in chosen], f"not in the {split} split")
    return reading


def read_listed_pictures(tree: Tree, table: str, split: str, form: Form, progress: bool) -> Reading:
    catalogue = Catalogue(tree, picture_names(tree))
    layouts.annotate_from(catalogue, table)
    _report_rows(catalogue)
    if not catalogue.pictures:
        catalogue.problems.raise_any()
        first = some([row.image for row in catalogue.unmatched])
        raise ValueError(f"{some([table])} lists no pictures that are in {tree}" + (first and f", such as {first}"))
    selection = select(catalogue, splits_of(catalogue), split)
    unread.check_columns(catalogue, _lacking(catalogue, selection, has_splits=True))
    return _decoded(catalogue, selection, form, (table, split), progress)


def _read_indexed(tree: Tree, index: stackgan.Index, form: Form, progress: bool) -> Reading:
    """StackGAN's pickles give the split and the order. Captions come from any layout beside them."""
    pictures = picture_names(tree)
    pickled = None if pictures else stackgan.pickled_images(tree, index, form)
    catalogue = Catalogue(tree, [f"{key}.jpg" for key in index.keys] if pickled else pictures)
    catalogue.reports_orphans = False  # the other split's captions have no picture here
    layouts.annotate(catalogue)
    catalogue.is_published = not pickled  # pickled images are read whole, so each needs its caption
    places = stackgan.places(catalogue, index)
    names = [name for name, _ in places]
    if not names:
        catalogue.problems.raise_any()
        raise ValueError(f"found none of the pictures that {some([index.name])} lists in {tree}: {some(index.keys)}")
    selection = paired(catalogue, names, labels_of(catalogue, names, names) if index.labels is None else {})
    stored = {"labels": index.labels, "captions": index.embeddings}
    lacking = [kind for kind in _lacking(catalogue, selection, has_splits=True) if stored[kind] is None]
    unread.check_beside_pictures(catalogue, lacking)
    if pickled:
        catalogue.problems.raise_any()
        images = stackgan.read_pickled_images(tree, pickled, len(names), form)
        data = Data(images, *_annotations(catalogue, selection))
        reading = Reading(data, are_pictures=True, was_resized=form.size is not None)
    else:
        reading = _decoded(catalogue, selection, form, index.name, progress)
    data = reading.data
    kept = set(selection.pictures)
    rows = [place for name, place in places if name in kept]
    labels = data.labels if index.labels is None else index.labels[rows]
    embeddings = None if index.embeddings is None else index.embeddings[rows]
    return reading._replace(data=Data(data.images, labels, data.captions, embeddings, data.names))


def _report_rows(catalogue: Catalogue) -> None:
    for row in catalogue.without_image:
        catalogue.problems.leave_out(NO_IMAGE, str(row))


def _lacking(catalogue: Catalogue, selection: Selection, has_splits: bool) -> list[str]:
    """What the set has nowhere."""
    has_labels = selection.labels or catalogue.labels or catalogue.other_labels
    has = {"captions": catalogue.captions, "labels": has_labels, "splits": has_splits}
    return [kind for kind, present in has.items() if not present]


def _decoded(catalogue: Catalogue, selection: Selection, form: Form, part: object, progress: bool) -> Reading:
    reading = decode_all(catalogue, selection.pictures, form, part, progress)
    labels, captions = _annotations(catalogue, selection)
    catalogue.problems.warn_of_left_out()
    paths = [catalogue.tree.files[name].path for name in selection.pictures]
    return reading._replace(data=Data(reading.data.images, labels, captions, names=paths))


def _annotations(catalogue: Catalogue, selection: Selection) -> tuple[Array | None, list[list[str]] | None]:
    names = selection.pictures
    labels = labels_from_text([selection.labels[name] for name in names]) if selection.labels else None
    if names[0] not in catalogue.captions:
        return labels, None
    return labels, as_captions([tidy(catalogue.captions[name]) for name in names], len(names))
