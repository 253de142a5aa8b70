"""Files that no reader took. A set is refused rather than read without the captions, labels or split in them."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from .annotations import is_prose
from .catalogue import NO_IMAGE, Catalogue
from .filenames import as_folder, base, is_archive, parent, suffix, without_suffix, words
from .layouts import SUFFIXES, sidecars
from .problems import some, warn_about
from .splits import split_of_file, split_within
from .tree import Tree

# Formats that one line of another library reads. {} is the file.
_HDF5 = 'h5py.File({})["images"][:], with the name of your array'
_TORCH = "torch.load({}, weights_only=True)"
_PICKLE = "pandas.read_pickle({}), if you trust the file, as a pickle can run code"
ONE_LINERS = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), _HDF5),
    **dict.fromkeys((".pt", ".pth"), _TORCH),
    **dict.fromkeys((".pkl", ".pickle"), _PICKLE),
    ".parquet": 'datasets.load_dataset("parquet", data_files={}, split="train")',
    ".arrow": "datasets.Dataset.from_file({})",
    ".mat": 'scipy.io.loadmat({})["X"].transpose(3, 0, 1, 2), with the name and axes of your array',
    ".amat": 'numpy.loadtxt({}, "uint8").reshape(-1, 28, 28)',
    ".safetensors": 'safetensors.numpy.load_file({})["images"], with the name of your array',
}
_SHEETS = (".xlsx", ".xls", ".ods", ".parquet", ".arrow")
_BINARY = (*_SHEETS, *ONE_LINERS, ".npy", ".npz", ".t7", ".7z", ".rar")
_TEXT = (*SUFFIXES, ".caption", ".xml", ".yaml", ".yml", ".ndjson", ".tab", ".psv", ".lst", ".list", ".dat")
_BY_NAME = {"captions": r"caption|descriptions|\.token\b", "labels": "label|^y[-_.]", "splits": "split|partition"}
_ADVICE = "Put them in a metadata.csv with the columns file_name and text, label or split; or pass the images alone"


def nothing_to_read(tree: Tree) -> ValueError:
    for name, file in tree.files.items():
        if line := ONE_LINERS.get(suffix(name)):
            return ValueError(f"{suffix(name)} files are not read. Pass the result of {line.format(repr(file.path))}")
    return ValueError(
        f"found no pictures, archives, .npy, .npz, idx, CIFAR or pixel CSV files in {tree} "
        f"(saw {some(tree.names) or 'no files'}). Load another format yourself, and pass an array or a Dataset"
    )


def check_beside_arrays(tree: Tree, names: Iterable[str], lacking: Collection[str]) -> None:
    """`lacking` is what the set was read without: captions, labels or splits."""
    for kind in lacking:
        if files := [name for name in names if _is_data(name) and re.search(_BY_NAME[kind], base(name))]:
            raise ValueError(
                f"the {kind} in {some(files)} cannot be paired with the array in {tree}: "
                "pass pixelrs.Data(images, labels, captions), or the array's own path to do without them"
            )


def check_beside_pictures(catalogue: Catalogue, lacking: Collection[str]) -> None:
    """Adds to the catalogue's problems, and warns of files whose content is unknown."""
    _check_unmatched(catalogue, lacking)
    check_columns(catalogue, lacking)
    names = [name for name in catalogue.unread_files() if _is_data(name)]
    orphans = _orphans(catalogue, names)
    doubtful = []
    for name in names:
        kinds, names_pictures = _content(catalogue, name, lacking)
        for kind in kinds:
            catalogue.problems.add(f"Files with {kind} in a form that is not read. {_ADVICE}", name)
        if kinds:
            orphans.pop(name, None)
        elif names_pictures or suffix(name) in (".csv", ".tsv", ".jsonl", *_SHEETS) or not catalogue.tree.size(name):
            doubtful.append(name)
    _check_orphans(catalogue, list(orphans))
    if catalogue.problems.is_fatal:
        return
    if "captions" in lacking:
        warn_about(doubtful, "not read (captions and labels belong in metadata.csv or metadata.jsonl)")
    warn_about([name for name in names if suffix(name) in (".npy", ".npz", ".mat")], "not read, beside picture files")
    folders = {part for name in catalogue.pictures for part in parent(name).split("/")} if names else set()
    packed = [name for name in names if is_archive(name) and as_folder(name.rpartition("/")[2]) not in folders]
    warn_about(packed, "not read, beside picture files (unpack them to add them)")


def _is_data(name: str) -> bool:
    return suffix(name) in (*_TEXT, *_BINARY) or is_archive(name)


def _check_unmatched(catalogue: Catalogue, lacking: Collection[str]) -> None:
    for row in catalogue.unmatched:
        kind = "captions" if row.captions else "labels" if row.label is not None else "splits"
        if kind in lacking:
            catalogue.problems.add("Files that name no image of this set", str(row))
        elif not split_of_file(row.origin):  # a split's pictures are often a download of their own
            catalogue.problems.leave_out("Files that name no image of this set", str(row))


def check_columns(catalogue: Catalogue, lacking: Collection[str]) -> None:
    """Columns of unknown names may be the captions or labels. Only `metadata` is expected to hold anything else."""
    for table, columns in catalogue.other_columns.items() if "captions" in lacking else ():
        advice = "name a column text or label to use it"
        if "labels" in lacking and "metadata" not in words(table) and not catalogue.splits:
            catalogue.problems.add(f"Tables with no captions or labels: {advice}", f"{table}: {some(columns)}")
        elif "labels" in lacking or catalogue.labels:
            warn_about(columns, f"columns of {some([table])} are not used ({advice})")


def _orphans(catalogue: Catalogue, names: Sequence[str]) -> dict[str, None]:
    """Text files that lie where a picture's captions would."""
    texts = [name for name in names if suffix(name) in sidecars.TEXT_SUFFIXES]
    folders = {parent(picture) for picture in catalogue.pictures} if texts else set()
    return dict.fromkeys(name for name in texts if parent(name) in folders or sidecars.is_in_caption_folder(name))


def _check_orphans(catalogue: Catalogue, orphans: Sequence[str]) -> None:
    if catalogue.captions:
        for name in orphans if catalogue.reports_orphans else ():
            catalogue.problems.leave_out(NO_IMAGE, name)
    elif len(orphans) >= max(2, len(catalogue.pictures) / 2):
        for name in orphans:
            catalogue.problems.add(NO_IMAGE, name)
    else:
        warn_about(orphans, "not read as captions, as no image has the same name")


def _content(catalogue: Catalogue, name: str, lacking: Collection[str]) -> tuple[list[str], bool]:
    """Which of `lacking` a file seems to hold, and whether it speaks of the pictures."""
    kinds = {kind for kind, pattern in _BY_NAME.items() if re.search(pattern, base(name))}
    if suffix(name) not in _TEXT:
        if re.search("metadata|annotation|^text", base(name)) and {"captions", "labels"} <= set(lacking):
            kinds.add("captions")
        return [kind for kind in lacking if kind in kinds], False
    is_namesake = bool(catalogue.lookup.find(without_suffix(base(name))))
    if not lacking or ("captions" not in lacking and (is_namesake or sidecars.is_in_caption_folder(name))):
        return [], False
    lines = catalogue.tree.excerpt(name).splitlines()
    about = lines if is_namesake else list(_lines_about_pictures(catalogue, lines))
    is_markup = suffix(name) in (".json", ".xml", ".yaml", ".yml")
    if (
        about
        and is_markup
        and re.search(r"caption|descriptions|sentences|conversations", "\n".join(lines), re.IGNORECASE)
    ):
        kinds.add("captions")
    if about and not is_markup and 2 * sum(map(is_prose, about)) > len(about):
        kinds.add("captions")
    if about and not is_namesake and (split_within(name) or _names_splits(about)):
        kinds.add("splits")
    return [kind for kind in lacking if kind in kinds], bool(about)


def _lines_about_pictures(catalogue: Catalogue, lines: Iterable[str]) -> Iterator[str]:
    """Those that name a picture, without its name. Short words and numbers match by chance, so they do not count."""
    for line in lines:
        for word in re.findall(r"[^\s,;|:#\"'<>()\[\]{}]{5,}", line):
            if not word.isalpha() and catalogue.lookup.find(word.rpartition("/")[2]):
                yield line.replace(word, ",")
                break


def _names_splits(lines: Sequence[str]) -> bool:
    return len(set(re.findall(r"(?<![\w/])(train|test|val)(?![\w/])", "\n".join(lines).lower()))) > 1
