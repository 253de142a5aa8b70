"""Sources on disk. A picture is one flat value, which identifies it in the result."""

import csv
import gzip
import io
import json
import os
import pickle
import shutil
import struct
import tempfile
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from picture_sets import encoded, values, write
from pixelrs.data import decode, read_data, spool

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RGB = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PIXELRS_CACHE", str(folder))
    return folder


def keyed_png(depth, colour_type, row, key):
    """Two pixels in a layout that Pillow cannot write, with a transparent colour."""
    chunks = {
        b"IHDR": struct.pack(">2I5B", 2, 1, depth, colour_type, 0, 0, 0),
        b"tRNS": key,
        b"IDAT": zlib.compress(b"\0" + row),
        b"IEND": b"",
    }
    body = (len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(body)


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_splits_and_class_folders(tmp_path, packing):
    files = {"train/cat/a.PNG": 1, "train/train/b.jpg": 2, "val/train/c.png": 3, "train/cat/._a.PNG": "", "README": ""}
    source = write(tmp_path / "set" / "test", {**files, "train/Thumbs.db": "", "__MACOSX/d.png": ""}).parent
    if packing:
        source = shutil.make_archive(tmp_path / "packed", packing, source)
    train, test = read_data(source), read_data(source, split="test")
    assert (values(train), train.labels.tolist(), train.images.shape) == ([1, 2], ["cat", "train"], (2, 4, 4, 1))
    assert (values(test), test.labels.tolist()) == ([3], ["train"])


def test_a_set_without_splits_ignores_split(tmp_path):
    data = read_data(write(tmp_path, {"10/a.png": 1, "2/b.png": 2}), split="test")
    assert (values(data), data.labels.tolist()) == ([1, 2], [10, 2])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/a.png": 1, "test/b.png": 2, "stray.png": 3}, "no split: stray.png"),
        ({"cat/a.png": 1, "stray.png": 3}, "no class folder: stray.png"),
        ({"a.png": 1, "sheet.csv": ""}, "not read.*sheet.csv"),
        ({"a.png": 1, "b.txt": "text"}, "not read as captions.*b.txt"),
        ({"a.png": 1, "b.png": 2, "labels.csv": "file,label\na.png,1\nb.png,N/A"}, "names, because of: N/A"),
        ({"a.png": 1, "b.png": 2, "labels.csv": "file,label\na.png,cat\nb.png,Cat"}, "only in case"),
    ],
)
def test_nothing_is_passed_over_silently(tmp_path, files, message):
    with pytest.warns(UserWarning, match=message):
        read_data(write(tmp_path, files))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encoded(Image.fromarray(np.array([[0x4000, 0xFFFF]], np.uint16))), [64, 255]),
        (encoded(Image.new("RGBA", (1, 1), (255, 0, 0, 128))), [255, 127, 127]),
        (encoded(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), [0, 255, 255]),
        (encoded(Image.new("RGB", (1, 1), "red").quantize(), transparency=0), [255, 255, 255]),
        (keyed_png(4, 0, b"\x12", b"\0\1"), [255, 34]),
        (keyed_png(16, 0, b"\x10\0\x10\1", b"\x10\0"), [255, 16]),
        (keyed_png(16, 2, b"\x10\0" * 3 + b"\0\0" * 3, b"\x10\0" * 3), [255, 255, 255, 0, 0, 0]),
    ],
    ids=["16-bit", "alpha", "cmyk", "palette", "4-bit key", "16-bit key", "48-bit key"],
)
def test_pixel_formats(tmp_path, content, expected):
    assert read_data(write(tmp_path, {"a.png": content}) / "a.png").images.ravel().tolist() == expected


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(tmp_path, {"a.png": encoded(Image.fromarray(RGB[0, :5]), exif=exif)})
    assert np.array_equal(read_data(tmp_path).images[0], np.rot90(RGB[0, :5], -1))


def test_mixed_sizes_and_colours(tmp_path):
    write(tmp_path, {"a.png": 7, "b.png": encoded(Image.new("RGB", (9, 5), "red"))})
    with pytest.raises(ValueError, match=r"a.png is 4x4, b.png is 5x9.*size="):
        read_data(tmp_path)
    assert read_data(tmp_path, size=(2, 3)).images.tolist() == [[[[7, 7, 7]] * 3] * 2, [[[255, 0, 0]] * 3] * 2]
    assert read_data(tmp_path, size=1, channels=1).images.ravel().tolist() == [7, 76]


def test_one_error_names_every_problem(tmp_path):
    cut = encoded(Image.fromarray(RGB[0]))[:200]
    files = {"ok.png": 1, "ok.txt": "x", "cut.png": cut, "cut.txt": "x", "script.jpg": "%!PS-Adobe-3.0 EPSF-3.0\n"}
    with pytest.raises(ValueError) as caught:
        read_data(write(tmp_path, {**files, "orphan.txt": "x", "bare.png": 2, "README.txt": "x"}))
    message = str(caught.value)
    assert all(part in message for part in ("cut.png: ", "script.jpg: not a picture", "orphan.txt", "bare.png"))
    assert "ok." not in message and "README" not in message


def test_text_files_beside_pictures(tmp_path):
    decomposed = unicodedata.normalize("NFD", "꽃.png")
    write(tmp_path, {"a.b.png": 1, "A.b.TXT": "\ufeffone\r\n\r\nt\ufffd\ufffdwo", decomposed: 2, "꽃.txt": "빨간 꽃"})
    assert read_data(tmp_path).captions == [["one", "t wo"], ["빨간 꽃"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", 'file_name,text,label\nb.png,z,2\na.png,"x, y",1\na.png,w,1\n'),
        ("Metadata.CSV", "\ufeffMy set;;\r\n\r\nFile Name;Text;Label\r\n;;\r\nA.PNG;x, y;1,0\r\na;w;\r\n./b.png;z;2"),
        ("captions.tsv", "label\timage\tcaption_1\tcaption_2\n1\ta.png\tx, y\tw\n2\tb.png\tz\n"),
        (
            "metadata.jsonl",
            '{"file_name":"a.png","text":["x, y","w"],"label":1}\n\n{"file_name":"b.png","text":"z","label":2}',
        ),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, text):
    write(tmp_path, {"a.png": 1, "b.png": 2, name: text})
    for data in (read_data(tmp_path), read_data(tmp_path / name)):
        assert (values(data), data.captions, data.labels.tolist()) == ([1, 2], [["x, y", "w"], ["z"]], [1, 2])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.text("aé꽃,;|\"' \n\t", min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t|"))
def test_any_captions_survive_a_table(captions, delimiter):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("file_name", "text"), *(("a.png", text) for text in captions)])
    with tempfile.TemporaryDirectory() as folder:
        data = read_data(write(Path(folder), {"a.png": 1, "metadata.csv": table.getvalue()}))
    assert data.captions == [[" ".join(text.split()) for text in captions]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,text\np/a.png,x, y", "line 2: more cells"),
        ('file_name,text\np/a.png,"x\nq/a.png,y', "line 2.*quote"),
        ("file_name,text\np/a.png,x\ngone.png,y", r"(?s)gone.png \(in metadata.csv, line 3.*caption.*q/a.png"),
        ("file_name,text\na.png,x", "several images"),
        ("file_name,label\np/a.png,x\np/a.png,y", "two labels"),
        ("file_name,text\n", "without rows"),
        ("p/a.png,x", "no header"),
        ("file_name,text\np/a.png,é".encode("latin1"), "metadata.csv.*UTF-8"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_data(write(tmp_path, {"p/a.png": 1, "q/a.png": 2, "metadata.csv": text}))


def test_tables_can_make_the_splits(tmp_path):
    write(tmp_path, {"a.png": 1, "b.png": 2, "train.csv": "file,text\nb.png,x", "test.csv": "file,text\na.png,y"})
    assert (values(read_data(tmp_path)), values(read_data(tmp_path, split="test"))) == ([2], [1])


def test_coco(tmp_path):
    for value, split in enumerate(("train2017", "val2017")):
        notes = [{"image_id": 9, "caption": caption} for caption in (split, "more\n")]
        document = json.dumps({"images": [{"id": 9, "file_name": f"{value}.jpg"}], "annotations": notes})
        write(tmp_path, {f"{split}/{value}.jpg": value, f"annotations/captions_{split}.json": document})
    assert read_data(tmp_path).captions == [["train2017", "more"]]
    assert read_data(tmp_path).labels is None
    assert values(read_data(tmp_path / "annotations/captions_val2017.json")) == [1]
    shutil.rmtree(tmp_path / "train2017")
    assert read_data(tmp_path).captions == [["val2017", "more"]]


def test_cub(tmp_path):
    bird = np.zeros((40, 40), np.uint8)
    bird[8:20, 18:30] = 200  # 1.5 times the box
    embeddings = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    # [numpy.int64(7), numpy.int64(5)] as Python 2 writes it.
    scalar = (
        b"cnumpy.core.multiarray\nscalar\n(cnumpy\ndtype\n(S'i8'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbS'%s'\ntRa"
    )
    classes = b"(l" + b"".join(scalar % (first + rb"\x00" * 7) for first in (rb"\x87", rb"\x05")) + b"."
    files = {
        "train/filenames.pickle": b"(lS'002.B/b'\naS'001.A/a'\na.",
        "train/class_info.pickle": classes,
        "train/char-CNN-RNN-embeddings.pickle": pickle.dumps(list(embeddings), 2),
        "test/filenames.pickle": pickle.dumps(["003.C/c"]),
        "CUB_200_2011/images/001.A/a.jpg": 1,
        "CUB_200_2011/images/002.B/b.jpg": encoded(Image.fromarray(bird)),
        "CUB_200_2011/images/003.C/c.jpg": 3,
        "CUB_200_2011/images.txt": "1 001.A/a.jpg\n2 002.B/b.jpg\n3 003.C/c.jpg\n",
        "CUB_200_2011/bounding_boxes.txt": "1 0.0 0.0 4.0 4.0\n2 20.0 10.0 8.0 8.0\n3 0.0 0.0 4.0 4.0\n",
        **{f"text_c10/{key}.txt": key[-1] for key in ("001.A/a", "002.B/b", "003.C/c")},
    }
    data = read_data(write(tmp_path, files), size=12)
    assert (data.images[0] == 200).all() and values(data) == [200, 1]
    assert (data.captions, data.labels.tolist()) == ([["b"], ["a"]], [135, 5])
    assert np.array_equal(data.embeddings, embeddings)
    assert values(read_data(tmp_path, split="test")) == [3]


def test_oxford_with_pictures_pickles_or_both(tmp_path):
    write(tmp_path, {"jpg/image_1.jpg": 1, "jpg/image_2.jpg": 2})
    write(tmp_path, {"text_c10/class_00007/image_1.txt": "one", "text_c10/class_00003/image_2.txt": "two"})
    data = read_data(tmp_path)
    assert (data.captions, data.labels.tolist()) == ([["one"], ["two"]], ["class_00007", "class_00003"])
    write(tmp_path, {"train/filenames.pickle": pickle.dumps(["jpg/image_2"])})
    assert (values(read_data(tmp_path)), read_data(tmp_path).captions) == ([2], [["two"]])
    shutil.rmtree(tmp_path / "jpg")
    data = read_data(write(tmp_path, {"train/32images.pickle": pickle.dumps([RGB[0]], 5)}))
    assert np.array_equal(data.images, RGB[:1]) and data.captions == [["two"]]


def test_loading_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path, {"a/filenames.pickle": pickle.dumps(MakesFolder()), "b/test_batch": pickle.dumps(np.array([{}]))})
    np.save(tmp_path / "c.npy", np.array([MakesFolder()]))
    np.savez(tmp_path / "d.npz", np.array([MakesFolder()]))
    for name, message in {"a": "refused.*mkdir", "b": "array of object", "c.npy": "object", "d.npz": "Object"}.items():
        with pytest.raises(ValueError, match=message):
            read_data(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_numpy_files(tmp_path):
    np.save(tmp_path / "any.npy", RGB)
    assert np.array_equal(read_data(tmp_path / "any.npy").images, RGB)
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in/set.npz", x_train=RGB[:3], y_train=[4, 5, 6], x_test=RGB[3:], y_test=[7])
    for source in (
        tmp_path / "in/set.npz",
        tmp_path / "in",
        shutil.make_archive(tmp_path / "z", "zip", tmp_path / "in"),
    ):
        data = read_data(source, split="test")
        assert np.array_equal(data.images, RGB[3:]) and data.labels.tolist() == [7]
    np.savez(tmp_path / "two.npz", first=RGB, second=RGB)
    with pytest.raises(ValueError, match=r"cannot tell.*first.npy, second.npy"):
        read_data(tmp_path / "two.npz")


def test_idx(tmp_path):
    for prefix, value in (("train", b"\1"), ("t10k", b"\2")):
        images, labels = struct.pack(">4I", 0x803, 1, 2, 3) + value * 6, struct.pack(">2I", 0x801, 1) + value
        write(
            tmp_path, {f"{prefix}-images-idx3-ubyte": images, f"{prefix}-images-idx3-ubyte.gz": gzip.compress(images)}
        )
        write(tmp_path, {f"{prefix}-labels-idx1-ubyte.gz": gzip.compress(labels)})
    for data in (read_data(tmp_path, split="test"), read_data(tmp_path / "t10k-images-idx3-ubyte.gz")):
        assert (data.images.shape, values(data), data.labels.tolist()) == ((1, 2, 3, 1), [2], [2])


@pytest.mark.parametrize("binary", [False, True])
def test_cifar(tmp_path, binary):
    for index, name in enumerate(("data_batch_1", "data_batch_2", "test_batch")):
        planes = RGB[index].transpose(2, 0, 1).reshape(1, -1)
        content = bytes([index]) + planes.tobytes() if binary else pickle.dumps({b"data": planes, b"labels": [index]})
        write(tmp_path, {name + ".bin" * binary: content})
    data = read_data(tmp_path)
    assert np.array_equal(data.images, RGB[:2]) and data.labels.tolist() == [0, 1]
    assert read_data(tmp_path, split="test").labels.tolist() == [2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", b"PK", "damaged"),
        ("a.tar.gz", b"\x1f\x8b", ""),
        ("a.npy", b"\x93NUMPY", ""),
        ("a-idx3-ubyte", struct.pack(">4I", 0x803, 9, 2, 2), "length"),
        ("a-idx3-ubyte", struct.pack(">4I", 0x803, 2**31, 2**31, 2), "limit"),
        ("test_batch.bin", b"short", "CIFAR"),
        ("a.pgm", b"P5 13000 13000 255 ", "limit"),
    ],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_damaged_files_are_named(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_data(write(tmp_path, {name: content}) / name)


def test_the_cache_decodes_once_and_notices_changes(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(decode, "_CACHED_FROM_FILES", 1)
    write(tmp_path, {"train/a.png": 1, "train/b.png": 2, "test/c.png": 3})
    first, _ = read_data(tmp_path), read_data(tmp_path, split="test")
    assert isinstance(first.images, np.memmap) and not first.images.flags.writeable
    with monkeypatch.context() as patch:
        patch.setattr(decode, "decode", None)
        assert (values(read_data(tmp_path)), values(read_data(tmp_path, split="test"))) == ([1, 2], [3])
    write(tmp_path, {"train/b.png": "broken"})
    for _ in range(2):
        with pytest.raises(ValueError, match=r"b\.png"):
            read_data(tmp_path)
    assert values(read_data(write(tmp_path, {"train/b.png": 9}))) == [1, 9]
    assert values(first) == [1, 2]
    assert sorted(path.suffix for path in cache.rglob("*.*") if path.suffix != ".lock") == [".pixels"] * 2


def test_a_split_column_keeps_test_images_out_of_training(tmp_path):
    table = "file_name,label,Split\na.png,1.00E+00,train\nb.png,2,Test\nc.png,3,training\n"
    source = write(tmp_path, {"a.png": 1, "b.png": 2, "c.png": 3, "metadata.csv": table})
    assert (read_data(source).labels.tolist(), values(read_data(source, split="val"))) == ([1, 3], [2])
    write(tmp_path, {"metadata.csv": table + "a.png,1.00E+00,test\nb.png,2,fold2\n"})
    with pytest.raises(ValueError, match=r"(?s)(?=.*two splits.*a\.png)(?=.*line 6.*'fold2')"):
        read_data(source)


@pytest.mark.parametrize("kind", ["dataset", "resized", "grey to colour", "npz"])
def test_a_large_source_is_mapped_from_disk_and_leaves_no_file(kind, tmp_path, cache, monkeypatch):
    np.savez_compressed(tmp_path / "set.npz", images=RGB)
    read = {
        "dataset": lambda: read_data(iter([RGB[0, ..., 0], *RGB, RGB[0].astype(int) + 300])),
        "resized": lambda: read_data(RGB, size=24),
        "grey to colour": lambda: read_data(RGB[..., 0], channels=3),
        "npz": lambda: read_data(tmp_path / "set.npz"),
    }[kind]
    expected = read().images
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 2000)
    found = read().images
    assert (isinstance(expected, np.memmap), isinstance(found, np.memmap), list(cache.iterdir())) == (False, True, [])
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_table_of_splits_alone_may_mark_only_the_test_images(tmp_path):
    files = {"cat/a.png": 1, "dog/b.png": 2, "dog/c.png": 3, "metadata.csv": "file,split\na.png,\nb.png,\nc.png,test"}
    train, test = (read_data(write(tmp_path, files), split=split) for split in ("train", "test"))
    assert (values(train), train.labels.tolist(), values(test)) == ([1, 2], ["cat", "dog"], [3])


def test_folders_that_may_be_splits_are_not_taken_for_classes(tmp_path):
    data = read_data(write(tmp_path / "a", {"seg_train/cat/a.png": 1, "seg_test/cat/b.png": 2}))
    assert (values(data), data.labels) == ([1], None)
    source = write(tmp_path / "b", {"steam_train/a.png": 1, "blood_test/b.png": 2})
    assert read_data(source).labels.tolist() == ["blood_test", "steam_train"]
