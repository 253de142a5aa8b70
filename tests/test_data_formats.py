"""Archives, files of many images, and the depth and orientation of pictures."""

import io
import pickle
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from picture_sets import as_bytes, encoded, tar_of, values, write
from pixelrs.data import array_files, decode, read_data
from pixelrs.data.form import Form
from pixelrs.data.read import read_source

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
GREY = RGB[..., :1]
TWELVE_BIT = np.array([[0, 100, 2050, 4095]], np.uint16)
TAR = tar_of({f"{n}.png": n for n in range(4)})  # 1,024 bytes a picture


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cut-in-a-header.tar", TAR[:2100]),
        ("cut-between-members.tar", TAR[:2048]),
        ("cut-in-a-member.tar", TAR[:2570]),
        ("bad-header.tar", flipped(TAR, 2050)),
        ("zeroed-header.tar", TAR[:2048] + bytes(512) + TAR[2560:]),
        ("bad-checksum.tar.gz", flipped(tar_of({"a.png": 1}, "w:gz"), -6)),
        ("cut.tar.xz", tar_of({"a.png": 1}, "w:xz")[:-8]),
        ("cut.tar.bz2", tar_of({"a.png": 1}, "w:bz2")[:-3]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_tar_is_refused(tmp_path, name, content):
    for source in (write(tmp_path, {name: content}), tmp_path / name):
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            read_data(source)


def test_a_member_outside_its_archive_is_named(tmp_path):
    for name, members in {"one.zip": ("a.png", "../b.png"), "all.zip": ("../set/a.png", "../set/b.png")}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for value, member in enumerate(members):
                archive.writestr(member, as_bytes(value))
    with pytest.warns(UserWarning, match=r"outside their archive: \.\./b\.png"):
        assert values(read_data(tmp_path / "one.zip")) == [0]
    assert values(read_data(tmp_path / "all.zip")) == [0, 1]


@pytest.mark.parametrize("is_pickled", [False, True])
def test_downsampled_imagenet(tmp_path, is_pickled):
    for index, name in enumerate(("train_data_batch_2", "train_data_batch_10", "val_data")):
        rows = RGB[2 * index : 2 * index + 2].transpose(0, 3, 1, 2).reshape(2, -1)
        batch = {"data": rows, "labels": [index, 7], "mean": rows.mean(0)}
        if is_pickled:
            write(tmp_path, {name: pickle.dumps(batch)})
        else:
            np.savez(tmp_path / name, **batch)
    data = read_data(tmp_path)
    assert np.array_equal(data.images, RGB[:4]) and data.labels.tolist() == [0, 7, 1, 7]
    assert np.array_equal(read_data(tmp_path, split="test").images, RGB[4:])


def test_flat_rows_with_interleaved_colours(tmp_path):
    smooth = (np.indices((2, 8, 8, 3)).T @ [1, 4, 2, 80]).T.astype(np.uint8)
    np.save(tmp_path / "x.npy", smooth.reshape(2, -1))
    assert np.array_equal(read_data(tmp_path).images, smooth)


def test_quickdraw(tmp_path):
    np.save(tmp_path / "full_numpy_bitmap_cat.npy", GREY[:2].reshape(2, 64))
    assert np.array_equal(read_data(tmp_path).images, GREY[:2])
    np.save(tmp_path / "dog.npy", GREY[2:3].reshape(1, 64))
    data = read_data(tmp_path)
    assert np.array_equal(data.images, GREY[[2, 0, 1]]) and data.labels.tolist() == ["dog", "cat", "cat"]


def test_labels_in_a_file_of_their_own(tmp_path):
    for split, rows in (("train", slice(4)), ("test", slice(4, 6))):
        np.savez(tmp_path / f"set-{split}-imgs.npz", RGB[rows])
        np.savez(tmp_path / f"set-{split}-labels.npz", np.arange(6)[rows])
    data = read_data(tmp_path, split="test")
    assert np.array_equal(data.images, RGB[4:]) and data.labels.tolist() == [4, 5]


def test_arrays_are_not_read_without_their_annotations(tmp_path):
    np.savez(tmp_path / "set.npz", images=RGB, digit=np.arange(6))
    with pytest.raises(ValueError, match=r"digit\.npy.*name it 'labels'"):
        read_data(tmp_path / "set.npz")
    np.savez(tmp_path / "set.npz", images=RGB, labels=np.arange(6), split=["train", "test"] * 3)
    with pytest.raises(ValueError, match=r"split\.npy is not read"):
        read_data(tmp_path / "set.npz")
    np.save(write(tmp_path / "other", {"captions.txt": "x\n" * 6}) / "images.npy", RGB)
    with pytest.raises(ValueError, match=r"captions\.txt cannot be paired"):
        read_data(tmp_path / "other")


PIXELS = [f"pixel{index}" for index in range(64)]


@pytest.mark.parametrize(
    ("header", "columns", "delimiter"),
    [
        (["label", *PIXELS], "LP", ","),
        ([*PIXELS, "digit"], "PL", ";"),
        (["", "label", *PIXELS], "ILP", ","),
        (PIXELS, "P", "\t"),
        (range(65), "LP", ","),
        ([], "LP", ","),
        ([], "PL", ","),
    ],
)
def test_a_csv_row_of_pixels(tmp_path, header, columns, delimiter):
    parts = {"I": np.arange(6), "L": np.arange(6) % 3, "P": GREY.reshape(6, -1)}
    rows = [header, *np.column_stack([parts[key] for key in columns])]
    write(tmp_path, {"train.csv": "\r\n".join(delimiter.join(map(str, row)) for row in rows)})
    for data in (read_data(tmp_path), read_data(tmp_path / "train.csv")):
        assert np.array_equal(data.images, GREY)
        assert np.array_equal(data.labels, parts["L"]) if "L" in columns else data.labels is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["label", *PIXELS], ["NaN", *"1" * 64]], "row 1 has no label"),
        ([["label", *PIXELS[1:]], "1" * 64], "not a square"),
        ([PIXELS, "1" * 64, "1" * 63], "line 3 has 63 cells"),
        ([PIXELS, ["0.5"] * 64], "line 2.*whole numbers"),
    ],
)
def test_bad_rows_of_pixels(tmp_path, rows, message):
    with pytest.raises(ValueError, match=message):
        read_data(write(tmp_path, {"a.csv": "\n".join(map(",".join, rows))}))


def test_a_preview_does_not_hide_the_arrays(tmp_path):
    np.save(write(tmp_path, {"preview.png": 1}) / "images.npy", RGB)
    with pytest.warns(UserWarning, match=r"not read.*preview\.png"):
        assert np.array_equal(read_data(tmp_path).images, RGB)


def test_a_npy_file_may_be_saved_over(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", RGB)
    data = read_data(tmp_path / "x.npy")
    np.save(tmp_path / "x.npy", 255 - RGB)
    assert np.array_equal(data.images, RGB)
    monkeypatch.setattr(array_files, "fits_in_memory", lambda size: False)
    assert isinstance(read_data(tmp_path / "x.npy").images, np.memmap)


def test_a_transposed_array_in_a_pickle(tmp_path):
    transposed = np.ascontiguousarray(RGB.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    files = {"filenames.pickle": pickle.dumps(list("abcdef")), "8images.pickle": pickle.dumps(transposed, 5)}
    assert np.array_equal(read_data(write(tmp_path, files)).images, RGB)


@pytest.mark.parametrize(
    ("name", "call"),
    [("a.hdf5", "h5py.File"), ("a.parquet", "load_dataset"), ("a.mat", "loadmat"), ("a.amat", "loadtxt")],
)
def test_other_formats_get_the_line_that_reads_them(tmp_path, name, call):
    for source in (write(tmp_path, {name: "0 1"}), tmp_path / name):
        with pytest.raises(ValueError, match=rf"{call}\(.*{name}"):
            read_data(source)


def test_a_mistyped_exif_tag_does_not_stop_the_rotation(tmp_path):
    orientation = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0)
    text_for_a_number = struct.pack(">HHI4s", 0x0128, 2, 4, b"abc\0")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + orientation + text_for_a_number + bytes(4)
    content = encoded(Image.fromarray(RGB[0, :5]), "JPEG", exif=exif)
    expected = np.rot90(Image.open(io.BytesIO(content)), -1)
    assert np.array_equal(read_data(write(tmp_path, {"a.jpg": content})).images[0], expected)


@pytest.mark.parametrize("cached_from", [1, 500])
@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_all_splits_share_the_depth_that_the_set_uses(tmp_path, monkeypatch, kind, cached_from):
    def picture(samples):
        return encoded(Image.fromarray(samples), kind)

    monkeypatch.setattr(decode, "_CACHED_FROM_FILES", cached_from)
    write(tmp_path, {f"train/a.{kind}": picture(TWELVE_BIT), f"test/b.{kind}": picture(TWELVE_BIT // 16)})
    for _ in range(2):
        data, depth, *_ = read_source(tmp_path, Form(), "test")
        assert (data.images.ravel().tolist(), depth) == ([0, 0, 8, 15], 12)
    assert read_data(tmp_path).images.ravel().tolist() == [0, 6, 128, 255]
    kept = read_source(tmp_path, Form(keeps_16_bit=True)).data.images
    assert kept.dtype == np.int32 and kept.ravel().tolist() == [0, 100, 2050, 4095]
    assert read_source(tmp_path / "test", Form(depth=10)).data.images.ravel().tolist() == [0, 1, 32, 63]
    with pytest.raises(ValueError, match=r"up to 4095.*10 bits"):
        read_source(tmp_path, Form(depth=10))
    write(tmp_path, {f"train/a.{kind}": picture(TWELVE_BIT // 16)})
    assert read_data(tmp_path, split="test").images.ravel().tolist() == [0, 6, 128, 255]


def test_twelve_bits_in_a_colour_png(tmp_path):
    samples = np.array([16, 2050, 4095], ">u2")
    chunks = {
        b"IHDR": struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"\0" + samples.tobytes()),
        b"IEND": b"",
    }
    body = (len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in chunks.items())
    write(tmp_path, {"a.png": b"\x89PNG\r\n\x1a\n" + b"".join(body)})
    assert read_data(tmp_path).images.ravel().tolist() == [1, 128, 255]
    assert read_source(tmp_path, Form((2, 2), keeps_16_bit=True)).data.images.tolist() == [[[samples.tolist()] * 2] * 2]


def test_16_bit_pictures_in_memory_share_a_depth():
    pictures = [Image.fromarray(TWELVE_BIT // 16), Image.fromarray(TWELVE_BIT)]
    for source in (pictures, [(picture, 0) for picture in pictures]):
        assert read_data(source).images.ravel().tolist() == [0, 0, 8, 15, 0, 6, 128, 255]
