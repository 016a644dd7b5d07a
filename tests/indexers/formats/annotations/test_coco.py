"""COCO JSON, with masks against pycocotools."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as reference

import gpudata as gd
from indexers.base.errors import DataWarning
from indexers.formats.annotations import coco
from tests.makers.annotations import CLASSES, assert_scenes, coco_document, write_coco, write_pictures
from tests.makers.batches import coordinates, one_batch

ALL = ["image", "boxes", "classes", "masks", "keypoints"]


@pytest.fixture
def pictures(tmp_path):
    return write_pictures(tmp_path / "train2017")


def opened(pictures, document=None, fields=None, **options):
    return gd.open(pictures, fields, annotations=write_coco(pictures.parent / "a.json", document), **options)


def test_fields(pictures):
    dataset = opened(pictures)
    assert (list(dataset.fields), dataset.fields["classes"].classes) == (ALL[:3], CLASSES)
    assert_scenes(dataset)
    assert_scenes(opened(pictures, fields=ALL))
    more = dataset.select(["image_id", "category_id", "iscrowd", "area"])
    assert {name: np.array(value).tolist() for name, value in more[3].items()} == {
        "image_id": 30,
        "category_id": [1, 4],
        "iscrowd": [0, 0],
        "area": [5, 5],
    }
    assert dataset.where("image_id > 15").paths() == [str(pictures / "2.png"), str(pictures / "3.png")]


def test_what_is_asked_for_later_still_leaves_with_its_box(pictures):
    fields = {"x": "image", "b": gd.Boxes("boxes", normalized=False, max_count=2), "m": "masks", "p": "keypoints"}
    dataset = opened(pictures).select(fields | {"c": "classes", "crowd": "iscrowd"})
    ops = [gd.CenterCrop((30, 16)), gd.SanitizeBoundingBoxes(without="crowd"), gd.RandomHorizontalFlip(1)]
    batch = one_batch(dataset, ops)
    assert batch["c"].tolist() == [[1, -1], [-1, -1], [-1, -1], [0, 1]]
    assert batch["m"][0].sum(axis=(1, 2)).tolist() == [8 * 14, 0]
    assert batch["p"][0, 0].tolist() == [[0, 0, 0], [7.5, 14.5, 2]]


def random_outline(rng, height, width):
    kind = rng.integers(4)
    if kind < 2:
        digits = rng.choice([0, 1, 2, 9])
        corners = (rng.uniform(-0.3, 1.3, (rng.integers(3, 12), 2)) * (width, height) for _ in range(kind + 1))
        polygons = [one.round(digits).ravel().tolist() for one in corners]
        return polygons, reference.decode(reference.merge(reference.frPyObjects(polygons, height, width)))
    mask = np.asfortranarray(rng.random((height, width)).cumsum(axis=0) % 9 < rng.choice([0, 1, 5, 9]), np.uint8)
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
    counts = reference.encode(mask)["counts"].decode() if kind == 2 else np.diff(edges, prepend=0).tolist()
    return {"size": [height, width], "counts": counts}, mask


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_masks_equal_those_of_pycocotools(pictures):
    rng, document = np.random.default_rng(0), coco_document()
    outlines, expected = zip(*(random_outline(rng, 30, 40) for _ in range(600)), strict=True)
    document["annotations"] = [document["annotations"][-1] | {"segmentation": one} for one in outlines]
    dataset = opened(pictures, document, ["image", "masks"])[:1]
    np.testing.assert_array_equal(dataset[0]["masks"], expected)
    batch = one_batch(dataset, [gd.CenterCrop((12, 18))])
    np.testing.assert_array_equal(batch["masks"][0], np.array(expected)[:, 9:21, 11:29])


def changed(key, change):
    document = coco_document()
    return document | {key: [one | change(one) for one in document[key]]}


@pytest.mark.parametrize(
    "document",
    [
        changed("images", lambda one: {"file_name": f"C:\\data\\JPEGImages\\{one['file_name']}"}),
        changed("images", lambda one: {"file_name": f"./train2017/{one['file_name']}"}),
        changed("images", lambda one: {"file_name": one["file_name"].replace(".png", ".jpg"), "height": None}),
        changed("images", lambda one: {"file_name": None, "coco_url": f"http://x/train2017/{one['file_name']}"}),
        changed("images", lambda one: {"id": str(one["id"]), "image_id": 1}),
        changed("annotations", lambda one: {"bbox": list(map(str, one["bbox"])), "image_id": float(one["image_id"])}),
        changed("annotations", lambda one: {"segmentation": [list(map(str, one["segmentation"][0]))], "iscrowd": "0"}),
        changed("annotations", lambda one: {"bbox": [], "segmentation": one["segmentation"][0]}),
    ],
)
def test_other_spellings(pictures, document):
    assert_scenes(opened(pictures, document, ALL))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings(pictures, tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps(coco_document(), indent=1), encoding)
    assert_scenes(gd.open(pictures, annotations=tmp_path / "a.json"))


def test_classes_may_be_given_in_another_order(pictures):
    dataset = opened(pictures, classes=["background", "no", "dog", "cat"])
    assert (dataset[0]["classes"].tolist(), dataset.fields["classes"].classes[0]) == ([3, 2, 1], "background")
    with pytest.raises(ValueError, match="lacks 'no'"):
        opened(pictures, classes=["cat", "dog"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"bbox": [1, 2, -3, 4]}, "bbox is"),
        ({"bbox": [1, 2, float("nan"), 4]}, "bbox is"),
        ({"category_id": 2}, 'category_id is 2, which is not among the "categories"'),
        ({"segmentation": [[1, 2, 3]]}, "3 numbers"),
        ({"segmentation": [[1, 2, 3, 4, 5, 1e9]]}, "far outside"),
        ({"segmentation": [[1, 2, 3, None]]}, "cannot be read"),
        ({"segmentation": {"size": [30, 40], "counts": [5, 6]}}, "covers 11 pixels"),
        ({"segmentation": {"size": [30, 40], "counts": "abc~"}}, "damaged"),
        ({"keypoints": [1, 2]}, "2 numbers"),
    ],
)
def test_a_wrong_annotation_is_named_or_costs_its_picture(pictures, change, words):
    document = coco_document()
    document["annotations"][1] |= change
    for _ in range(2):  # the second time from the cache
        with pytest.raises(gd.DataError, match=f"a.json, annotation 101: .*{words}"):
            opened(pictures, document)
    with pytest.warns(DataWarning, match="annotation 101"):
        assert [len(one["masks"]) for one in opened(pictures, document, ALL, on_error="skip")] == [3, 0, 1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps(coco_document())[:-9], "line 1, column .*cut short"),
        ("<annotation>", "no JSON"),
        ("[]", 'no list of "images"'),
        (json.dumps(coco_document() | {"annotations": [{"image_id": 0, "caption": "x"}]}), "Captions"),
        (json.dumps(changed("images", lambda one: {"id": 1})), '4 of its "images" have the id 1'),
        (json.dumps(changed("images", lambda one: {"file_name": "0.png"})), "both '0.png' and '0.png'"),
        (json.dumps(changed("images", lambda one: {"file_name": f"val2017/{one['file_name']}"})), "none of the pic"),
        (json.dumps(changed("annotations", lambda one: {"image_id": 7})), "image_id is 7"),
    ],
)
def test_wrong_files(pictures, tmp_path, text, words):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(gd.DataError, match=words):
        gd.open(pictures, annotations=tmp_path / "a.json")


def test_pictures_and_entries_without_a_partner(pictures):
    shutil.move(pictures / "2.png", pictures / "9.png")
    with pytest.warns(DataWarning, match="9.png"), pytest.raises(gd.DataError, match=r"'2\.png' is not in the source"):
        opened(pictures)
    with pytest.warns(DataWarning):
        assert [len(one["boxes"]) for one in opened(pictures, on_error="skip")] == [3, 0, 2]


def test_what_does_not_fit_its_picture_is_an_error(pictures):
    document = coco_document()
    document["images"][-1]["height"] = 60
    document["annotations"][0]["segmentation"] = []
    document["annotations"][2]["segmentation"] = {"size": [40, 30], "counts": [1200]}
    dataset = opened(pictures, document, ALL)
    for index, words in [
        (0, "30x40, but .* gives it as 60x40"),
        (2, "masks in .* is 40x30"),
        (3, "1 of 2 has no poly"),
    ]:
        with pytest.raises(gd.DataError, match=f"{index}.png: .*{words}"):
            dataset[index]


def test_pictures_are_turned_as_they_were_annotated(pictures, tmp_path):
    exif, upright = Image.Exif(), coordinates(30, 40)
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(pictures / "0.png", exif=exif)
    Image.fromarray(upright).save(pictures / "2.png", exif=exif)  # its size shows that the tag was ignored
    dataset = opened(pictures)
    gd.export(dataset, tmp_path / "out", to="tfrecord", verify=True)
    for samples in (dataset, gd.open(tmp_path / "out")):
        np.testing.assert_array_equal(one_batch(samples)["image"][[0, 2]], [upright] * 2)


def test_the_text_is_parsed_once_until_it_changes(pictures, tmp_path, monkeypatch):
    calls, read = [], coco.read
    monkeypatch.setattr(coco, "read", lambda *arguments: calls.append(1) or read(*arguments))
    path, options = write_coco(tmp_path / "a.json"), {"index_dir": tmp_path / "cache"}
    first, second = (gd.open(pictures, ALL, annotations=path, **options) for _ in range(2))
    assert_scenes(second)
    assert (len(calls), first.identity()) == (1, second.identity())
    (stored,) = (tmp_path / "cache" / "annotations").glob("*.npz")
    stored.write_bytes(stored.read_bytes()[:-99])
    assert_scenes(gd.open(pictures, ALL, annotations=path, **options))
    path.write_text(path.read_text().replace('"cat"', '"cow"'))
    assert gd.open(pictures, annotations=path, **options).fields["classes"].classes[0] == "cow"
