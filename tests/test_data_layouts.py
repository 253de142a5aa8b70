"""Captions, labels and splits in each layout: they are used, or the set is refused."""

import json
import pickle

import numpy as np
import pytest

from picture_sets import tar_of, values, write
from pixelrs._training.folder import fingerprint
from pixelrs._training.validation import Sets
from pixelrs.data import Data, read_data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TWO = {"pics/a1.jpg": 1, "pics/b2.jpg": 2}
CAPTIONS = [["a red bird", "it sits"], ["a blue car"]]


def lines(*records):
    return "\n".join(map(json.dumps, records))


def coco(captions):
    images = [{"id": index, "file_name": name} for index, name in enumerate(captions)]
    notes = [{"image_id": index, "caption": text} for index, texts in enumerate(captions.values()) for text in texts]
    return json.dumps({"images": images, "annotations": notes})


def by_split(source, splits=("train", "val", "test")):
    return [values(read_data(source, split=split)) for split in splits]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Set.token.txt", "a1.jpg#0\ta red bird\r\na1.jpg#1\tit sits\r\n\r\nb2.jpg#0\ta blue car\r\n"),
        ("results_2013.token", "a1.jpg#0 a red bird\na1.jpg#1 it sits\nb2.jpg#0 a blue car"),
        ("Set.token.txt", '"a1.jpg#0","a red bird"\na1.jpg#1,it sits\nb2.jpg#0,"a blue car"'),
        ("captions.txt", "a1.jpg\ta red bird\na1.jpg\tit sits\nb2.jpg\ta blue car"),
        ("descriptions.txt", "a1 a red bird\na1 it sits\nb2 a blue car"),
        (
            "results.csv",
            "image_name| comment_number| comment\na1.jpg| 0| a red bird\na1| 1| it sits\nb2| 0| a blue car",
        ),
        ("any.csv", 'raw,filename\n"[""a red bird"", ""it sits""]",a1.jpg\n"[\'a blue car\']",b2.jpg'),
        ("captions.csv", "id,english\na1,a red bird\na1,it sits\nb2,a blue car"),
        ("any.jsonl", lines({"image_id": "a1", "caption": CAPTIONS[0]}, {"image_id": "b2", "text": "a blue car"})),
        ("any.json", coco({"a1.jpg": CAPTIONS[0], "b2.jpg": CAPTIONS[1]})),
        ("any.json", json.dumps({"a1.jpg": CAPTIONS[0], "b2.jpg": "a blue car"})),
        ("any.json", json.dumps({"a1": {"caption": CAPTIONS[0]}, "b2": {"caption": "a blue car"}})),
        ("any.json", json.dumps([{"image": "a1", "caption": CAPTIONS[0]}, {"image": "b2", "caption": "a blue car"}])),
    ],
)
def test_caption_files_are_found_under_any_name(tmp_path, name, text):
    write(tmp_path, {**TWO, name: text})
    for data in (read_data(tmp_path), read_data(tmp_path / name)):
        assert (values(data), data.captions, data.labels) == ([1, 2], CAPTIONS, None)


def test_flickr8k_as_it_ships(tmp_path):
    files = {
        "Flicker8k_Dataset/1_ab.jpg": 1,
        "Flicker8k_Dataset/2_ab.jpg": 2,
        "Flicker8k_Dataset/3_ab.jpg": 3,
        "Flickr8k_text/Flickr8k.token.txt": "".join(f"{n}_ab.jpg#0\tDogs ran {n}\n" for n in "123") + "9.jpg.1#0\tx",
        "Flickr8k_text/Flickr8k.lemma.token.txt": "".join(f"{n}_ab.jpg#0\tdog run\n" for n in "123"),
        "Flickr8k_text/Flickr_8k.trainImages.txt": "2_ab.jpg\n",
        "Flickr8k_text/Flickr_8k.devImages.txt": "3_ab.jpg\n",
        "Flickr8k_text/Flickr_8k.testImages.txt": "1_ab.jpg\n",
        "Flickr8k_text/ExpertAnnotations.txt": "1_ab.jpg\t2_ab.jpg#0\t1\t1\t2\n",
    }
    write(tmp_path, files)
    for source in (tmp_path, tmp_path / "Flickr8k_text/Flickr8k.token.txt"):
        with pytest.warns(UserWarning, match=r"without an image: 9\.jpg\.1"):
            assert by_split(source) == [[2], [3], [1]]
            assert read_data(source).captions == [["Dogs ran 2"]]


@pytest.mark.parametrize("delimiter", "|\t")
@pytest.mark.parametrize("texts", [['" Stop " it says', "plain", "x"], ['"Stop', "plain", 'a 12"']])
def test_stray_quotes_are_text(tmp_path, delimiter, texts):
    rows = [f"image{delimiter}comment", *(f"a.png{delimiter}{text}" for text in texts)]
    assert read_data(write(tmp_path, {"a.png": 1, "results.csv": "\n".join(rows)})).captions == [texts]


def test_a_row_that_lacks_its_last_delimiter_is_named(tmp_path):
    table = "image_name| comment_number| comment\na.jpg| 0| A dog sits .\na.jpg| 1   A dog runs ."
    with pytest.warns(UserWarning, match=r"results\.csv, line 3"):
        assert read_data(write(tmp_path, {"a.jpg": 1, "results.csv": table})).captions == [["A dog sits ."]]


def test_karpathy_splits_override_cocos_folders(tmp_path):
    parts = [("train2014", "train"), ("val2014", "restval"), ("val2014", "val"), ("val2014", "test")]
    images = [
        {"filepath": folder, "filename": f"{n}.jpg", "split": split, "sentences": [{"raw": split, "tokens": []}]}
        for n, (folder, split) in enumerate(parts)
    ]
    write(tmp_path, {f"{folder}/{n}.jpg": n for n, (folder, _) in enumerate(parts)})
    data = read_data(write(tmp_path, {"dataset_coco.json": json.dumps({"images": images})}))
    assert (by_split(tmp_path), data.captions, data.labels) == ([[0, 1], [2], [3]], [["train"], ["restval"]], None)


COCO = {
    "train2017/t1.jpg": 1,
    "val2017/v2.jpg": 2,
    "test2017/x3.jpg": 3,
    "annotations/captions_train2017.json": coco({"t1.jpg": ["one"]}),
    "annotations/captions_val2017.json": coco({"v2.jpg": ["two"]}),
    "annotations/instances_val2017.json": coco({"v2.jpg": ["x"]}).replace("caption", "bbox"),
    "annotations/image_info_test2017.json": json.dumps({"images": [{"id": 3, "file_name": "x3.jpg"}]}),
}


def test_val_stands_in_for_a_test_split_without_captions(tmp_path):
    assert by_split(write(tmp_path, COCO), ["train", "val"]) == [[1], [2]]
    with pytest.warns(UserWarning, match="val stands in for test"):
        assert read_data(tmp_path, split="test").captions == [["two"]]


def test_coco_beside_stackgans_pickles(tmp_path):
    pickles = {"train/filenames.pickle": pickle.dumps(["t1"]), "test/filenames.pickle": pickle.dumps(["v2"])}
    write(tmp_path, {**COCO, **pickles, "test/val_captions.txt": "two\n"})
    assert [read_data(tmp_path, split=split).captions for split in ("train", "test")] == [[["one"]], [["two"]]]


CUB = {
    "CUB_200_2011/images/001.A/a.jpg": 1,
    "CUB_200_2011/images/001.A/b.jpg": 2,
    "CUB_200_2011/images/002.B/c.jpg": 3,
    "CUB_200_2011/images.txt": "1 001.A/a.jpg\n2 001.A/b.jpg\n3 002.B/c.jpg\n",
    "CUB_200_2011/image_class_labels.txt": "1 1\n2 1\n3 2\n",
    "CUB_200_2011/train_test_split.txt": "1 1\n2 0\n3 1\n",
    "CUB_200_2011/attributes/class_attribute_labels_continuous.txt": "0.0 1.5\n",
    **{f"text_c10/{key}.txt": key[-1] for key in ("001.A/a", "001.A/b", "002.B/c")},
}


def test_cubs_own_split(tmp_path):
    data = read_data(write(tmp_path, CUB))
    assert (by_split(tmp_path), data.labels.tolist()) == ([[1, 3], [2], [2]], ["001.A", "002.B"])


def test_a_part_of_cub_is_read_with_one_line_about_the_rest(tmp_path):
    write(tmp_path, {**CUB, "CUB_200_2011/images/001.A/extra.jpg": 9})
    (tmp_path / "CUB_200_2011/images/002.B/c.jpg").unlink()
    with pytest.warns(UserWarning, match=r"does not list: .*extra\.jpg.*002\.B/c\.txt") as seen:
        assert read_data(tmp_path).captions == [["a"]]
    assert len(seen) == 1 and "\n" not in str(seen[0].message)
    embeddings = np.arange(2.0).reshape(2, 1, 1)
    write(tmp_path, {"train/filenames.pickle": pickle.dumps(["002.B/c", "001.A/b"])})
    write(tmp_path, {"train/char-CNN-RNN-embeddings.pickle": pickle.dumps(embeddings)})
    with pytest.warns(UserWarning, match=r"missing: 002\.B/c"):
        data = read_data(tmp_path)
    assert (values(data), data.embeddings.tolist()) == ([2], [[[1.0]]])


def test_pickled_images_each_need_their_caption(tmp_path):
    images = pickle.dumps(np.zeros((2, 4, 4, 3), np.uint8))
    files = {"train/filenames.pickle": pickle.dumps(["a", "b"]), "train/4images.pickle": images, "text/b.txt": "x"}
    with pytest.raises(ValueError, match=r"without a caption.*\n  a\.jpg"):
        read_data(write(tmp_path, files))


@pytest.mark.parametrize(
    "names",
    [
        ("training/a.png", "dev/b.png", "eval/c.png"),
        ("train_0.png", "validation1.png", "my-evaluation.png"),
        ("data/my_train_dir/a.png", "data/valid 2/b.png", "data/test-files/c.png"),
        ("seg_train/seg_train/a.png", "seg_val/seg_val/b.png", "seg_test/seg_test/c.png"),
    ],
)
def test_hugging_face_split_names(tmp_path, names):
    write(tmp_path, {name: value for value, name in enumerate(names)})
    assert by_split(tmp_path) == [[0], [1], [2]] and read_data(tmp_path).labels is None


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        ({"train.txt": "a1.jpg\n", "test.txt": "b2.jpg\n"}, None),
        ({"val.txt": "pics/b2\n"}, None),
        ({"train_list.txt": "pics/a1.jpg 7\n", "val_list.txt": "pics/b2.jpg 8\n"}, [7]),
        ({"list_eval_partition.txt": "a1.jpg 0\nb2.jpg 2\n"}, None),
        ({"info.csv": "image_id,is_train,class\na1,1,x\nb2,0,y"}, ["x"]),
        ({"folds.json": '{"train": ["a1.jpg"], "test": ["b2.jpg"]}'}, None),
        ({"train1.csv": "file,label\na1,x", "my_test_file.csv": "file,label\nb2,y"}, ["x"]),
        (
            {"text_c10/class_1/a1.txt": "x", "text_c10/class_2/b2.txt": "y", "testclasses.txt": "class_2"},
            ["class_1"],
        ),
    ],
)
def test_files_that_give_the_split(tmp_path, files, labels):
    data = read_data(write(tmp_path, {**TWO, **files}))
    assert by_split(tmp_path, ["train", "test"]) == [[1], [2]]
    assert labels == (None if data.labels is None else data.labels.tolist())


@pytest.mark.parametrize(
    ("files", "expected", "labels"),
    [
        ({"train.jpg": 0, "test.jpg": 1, "a.jpg": 2, "b.jpg": 3}, [2, 3, 1, 0], None),
        ({"README": "", "my_test/x_train/a.png": 0, "my_test/x_test/b.png": 1}, [0], None),
        ({"valid/a.png": 0, "invalid/b.png": 1}, [1, 0], ["invalid", "valid"]),
        ({"cat/a.png": 0, "dog/b.png": 1, "test/cat/c.png": 2}, [0, 1], ["cat", "dog"]),
        ({"trainA/a.png": 0, "trainB/a.png": 1, "testA/a.png": 2, "testB/a.png": 3}, [0, 1], ["a", "b"]),
        ({"00000/00000_01.png": 0, "00001/00000_01.png": 1}, [0, 1], ["00000", "00001"]),
        ({"00000/00000.png": 0, "01000/01000.png": 1}, [0, 1], None),
        ({"000/a.png": 0, "000/a.txt": "x", "001/b.png": 1, "001/b.txt": "y"}, [0, 1], None),
        ({"0/a.png": 0, "0/a.txt": "x", "1/b.png": 1, "1/b.txt": "y"}, [0, 1], [0, 1]),
        ({"shard_0/cat/a.png": 0, "shard_1/dog/b.png": 1}, [0, 1], ["cat", "dog"]),
        ({"0/a.png": 0, "1/b.png": 1, "dataset.json": '{"labels": [["0/a.png", 5], ["1/b.png", 3]]}'}, [0, 1], [5, 3]),
        ({"0/a.png": 0, "1/b.png": 1, "dataset.json": '{"labels": null}'}, [0, 1], None),
        ({"a.png": 0, "b.png": 1, "a.cls": "4", "b.json": '{"label": 4}', "b.cls": "2\n"}, [0, 1], [4, 2]),
        ({"a.png": 0, "b.png": 1, "labels.csv": "id,breed\na,pug\nb,husky"}, [0, 1], ["pug", "husky"]),
        ({"x/a.png": 0, "y/b.png": 1, "mistakes.csv": "file,label\na.png,y"}, [0, 1], ["x", "y"]),
    ],
)
def test_classes_are_told_from_splits_and_shards(tmp_path, files, expected, labels):
    data = read_data(write(tmp_path, files))
    assert (values(data), None if data.labels is None else data.labels.tolist()) == (expected, labels)


def test_a_stray_picture_does_not_cost_the_labels(tmp_path):
    with pytest.warns(UserWarning, match=r"without a label: cover\.png"):
        data = read_data(write(tmp_path, {"cat/a.png": 1, "dog/b.png": 2, "cover.png": 3}))
    assert data.labels.tolist() == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"sheet.csv": "file_name,output\na1.jpg,a red bird\nb2.jpg,a blue car"}, r"with captions.*\n  sheet\.csv"),
        ({"about/a1.txt": "a red bird", "about/b2.txt": "a blue car"}, r"with captions.*\n  about/a1\.txt"),
        ({"pics/1.txt": "a red bird", "pics/2.txt": "a blue car"}, r"without an image.*\n  1\.txt"),
        ({"any.csv": "file,text\nx.jpg,one\ny.jpg,two"}, r"name no image.*\n  x\.jpg"),
        ({"any.token": "a1.jpg#0\tone".encode("utf-16")}, r"any\.token.*UTF-8"),
        ({"any.token": "a1.jpg#0\tone\tchecked"}, "line 1 has more cells"),
        ({"metadata.parquet": "PAR1"}, r"with captions.*\n  metadata\.parquet"),
        ({"text_c10.zip": "PK"}, r"with captions.*\n  text_c10\.zip"),
        ({"imagelabels.mat": "MATLAB"}, r"with labels.*\n  imagelabels\.mat"),
        ({"folds.yaml": "a1.jpg: train\nb2.jpg: test"}, r"with splits.*\n  folds\.yaml"),
        ({"train.csv": "file,species,age\na1,x,1\nb2,y,2"}, r"no captions or labels.*\n  train\.csv: species, age"),
        ({"train.txt": "a1.jpg\nb2.jpg", "test.txt": "b2.jpg"}, r"training split and another.*\n  pics/b2\.jpg"),
        ({"captions_val.json": coco({"b2.jpg": ["x"]})}, r"without a caption.*\n  pics/a1\.jpg"),
        ({"labels.csv": "file,label\na1,cat\nb2,nan"}, r"without a label.*\n  pics/b2\.jpg"),
        ({"labels.jsonl": '{"file":"a1","label":"cat"}\n{"file":"b2","label":NaN}'}, r"without a label.*\n.*b2\.jpg"),
        ({"metadata.csv": 'file,text\na1.jpg,"x\nb2.jpg,y"'}, "line 2.*later row"),
    ],
)
def test_a_set_is_not_read_without_its_annotations(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        read_data(write(tmp_path, {**TWO, **files}))


def test_metadata_with_only_other_columns(tmp_path):
    table = lines({"file_name": "pics/a1.jpg", "objects": {"bbox": []}}, {"file_name": "pics/b2.jpg", "width": 4})
    with pytest.warns(UserWarning, match="not used.*objects, width"):
        data = read_data(write(tmp_path, {**TWO, "metadata.jsonl": table}))
    assert (values(data), data.labels, data.captions) == ([1, 2], None, None)


def test_shards_are_one_set(tmp_path):
    def shard(value):
        return tar_of({"0.jpg": value, "0.json": json.dumps({"caption": f"v{value}", "width": 4})})

    files = {f"train-{n:05}-of-00020.tar": shard(n) for n in range(20)}  # more than are kept open
    write(tmp_path, {**files, "test-00000-of-00001.tar": shard(50), "other-00000-of-00001.tar": shard(60)})
    for source in (tmp_path, list(tmp_path.iterdir()), tmp_path.glob("*.tar")):
        data = read_data(source)
        assert (values(data), data.captions, data.labels) == (list(range(20)), [[f"v{n}"] for n in range(20)], None)
    assert read_data(tmp_path, split="test").names == [f"{tmp_path}/test-00000-of-00001.tar/0.jpg"]


def test_a_list_of_pictures_keeps_its_order(tmp_path):
    write(tmp_path, {"cat/a.png": 1, "cat/a.txt": "one", "cat/c.png": 3, "dog/b.png": 2, "dog/b.txt": "two"})
    paths = [str(tmp_path / name) for name in ("dog/b.png", "cat/a.png", "dog/b.png")]
    data = read_data(paths)
    assert (values(data), data.labels.tolist(), data.names) == ([2, 1, 2], ["dog", "cat", "dog"], paths)
    assert data.captions == [["two"], ["one"], ["two"]]
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        read_data([*paths, tmp_path / "gone.png"])


def test_names_follow_their_images_and_leave_fingerprints_alone(tmp_path):
    data = read_data(write(tmp_path, {f"{n % 2}/{n}.png": n for n in range(4)}))
    assert read_data(data, size=2).names == data.names and read_data(data.images).names is None
    sets = Sets.named_by(0.5, data, None)
    for part in (sets.training, sets.held):
        assert part.names == [str(tmp_path / f"{n % 2}/{n}.png") for n in values(part)]
    assert fingerprint(data) == fingerprint(Data(data.images, data.labels)) == "1ff94a47274a03d0"


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": 1, "metadata.csv": "file_name,text\na.png,x\n\x1b[2J.png,y"},
        {"\x1b[2J/a.png": "broken"},
        {"a.png": 1, "\x1b[2J\n.png": "broken"},
        {"\x1b[2J/a.docx": ""},
        {"a.png": 1, "b.png": 2, "labels.csv": "file,label\na.png,1\nb.png,\x1b[2J"},
        {"\x1b[2J/metadata.csv": "x", "a.png": 1},
    ],
)
def test_messages_hold_no_control_codes(tmp_path, files):
    with pytest.raises((ValueError, UserWarning)) as caught:
        read_data(write(tmp_path, files))
    assert "\x1b" not in str(caught.value) and r"\x1b[2J" in str(caught.value)


def test_a_label_that_is_not_utf8_is_named(tmp_path):
    write(tmp_path, {**TWO, "labels.jsonl": lines({"file": "a1", "label": "caf\udce9"}, {"file": "b2", "label": "x"})})
    with pytest.raises(ValueError, match=r"label 'caf\\udce9' is not valid UTF-8"):
        read_data(tmp_path)
