"""The code of docs/guides/detection.md. tests/frameworks runs its training loop."""

import gpudata as gd
from tests.makers.annotations import write_coco, write_pictures
from tests.makers.batches import noise, one_batch
from tests.makers.guides import run_page
from tests.makers.sources import open_examples, png


def test_detection_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "train2017")
    write_coco(tmp_path / "instances_train2017.json")
    names = run_page("detection.md", without="torch")
    shapes = {name: one_batch(names["coco"][:1], names[name])["image"].shape for name in ("ssd", "letterbox")}
    assert shapes == {"ssd": (1, 300, 300, 3), "letterbox": (1, 640, 640, 3)}
    assert one_batch(names["coco"][:1], names["multiscale"])["image"].shape[2] % 32 == 0

    record = {"image/encoded": png(noise((8, 10, 3))), "image/object/mask": png(noise((8, 10)) % 2)}
    record |= dict(zip(names["corners"], [[0.1], [0.25], [0.5], [1.0]], strict=True)) | {
        "image/object/class/label": [3]
    }
    record |= dict(zip(names["points"], [[0.2] * 17, [0.5] * 17, [2] * 17], strict=True))
    batch = one_batch(open_examples(tmp_path, [record], names["fields"]), [gd.RandomHorizontalFlip(1)], ragged=True)
    assert (batch["boxes"][0].tolist(), batch["keypoints"][0][0, 0].tolist()) == ([[5, 2, 9, 8]], [8, 4, 2])
    assert (batch["masks"][0] == noise((8, 10))[:, ::-1] % 2).all()
