import json

import pytest
from omegaconf import OmegaConf

from lavis_cl.datasets.vqacl import VQACLBuilder, task_of
from lavis_cl.errors import UserError
from tests.made_up_files import write_vqa

ROWS = [
    (1, "train", "what color is the", "What color is the kite?", ["red"] * 3 + ["pink"] * 7),
    (1, "train", "how", "How old is it?", ["new"] * 10),
    (2, "restval", "how many", "How many kites?", ["2"] * 10),
    (3, "val", "is this", "Is this woman waving?", ["yes"] * 10),
    (4, "test", "is this", "Is this a park?", ["no"] * 10),
]


def select(root, **settings):
    return VQACLBuilder(OmegaConf.create({"data_type": "images", "root": str(root), **settings})).select_records()


def test_tasks_and_splits(tmp_path):
    write_vqa(tmp_path, ROWS)
    records = select(tmp_path, image_filter=False)
    assert set(records) == {("train", "color"), ("train", "count"), ("val", "action"), ("test", "judge")}
    (color,) = records["train", "color"]
    assert (color.id, color.image, color.target) == ("1000", "train2014/COCO_train2014_000000000001.jpg", "pink")
    assert color.ranked_answers() == ["pink", "red"] and len(color.answers) == 10


def test_the_image_filter_keeps_mapped_categories_below_80(tmp_path):
    write_vqa(tmp_path, ROWS)
    with pytest.raises(UserError, match="image_filter=false"):
        select(tmp_path)
    categories = {"COCO_train2014_000000000001": 79, "COCO_val2014_000000000002": 80}
    (tmp_path / "ImgId_cate_map.json").write_text(json.dumps(categories))
    assert set(select(tmp_path)) == {("train", "color")}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v2_mscoco_val2014_annotations.json", '{"annotations": []}', "has no annotation"),
        ("v2_OpenEnded_mscoco_val2014_questions.json", '{"questions": []}', "is not in"),
        ("v2_OpenEnded_mscoco_val2014_questions.json", "[]", "not a VQA v2 question file"),
        ("dataset_coco.json", '{"images": []}', "image 1 of question 1000"),
        ("dataset_coco.json", '{"images": [', "not valid JSON"),
    ],
)
def test_files_that_do_not_fit_together_are_named(tmp_path, name, content, message):
    write_vqa(tmp_path, ROWS)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message) as error:
        select(tmp_path, image_filter=False)
    assert name in str(error.value)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("image_filter", "train", "test"),
    [
        (False, [907, 107, 1465, 215, 1045, 252, 280, 221, 304, 35], [32, 202, 79, 347, 835, 511, 636, 329, 445, 64]),
        (True, [817, 92, 1316, 190, 934, 237, 236, 201, 265, 33], [27, 175, 75, 314, 751, 477, 577, 299, 395, 60]),
    ],
)
def test_counts_of_the_real_sample(real_data, image_filter, train, test):
    categories = str((real_data / "vqacl/ImgId_cate_map.json").absolute())
    records = select(real_data / "vqa", image_filter=image_filter, category_map=categories)
    assert [len(records["train", task]) for task in VQACLBuilder.TASKS] == train
    assert [len(records["test", task]) for task in VQACLBuilder.TASKS] == test


@pytest.mark.real_data
def test_every_question_of_the_official_partitions_gets_its_task(real_data):
    paths = list(real_data.glob("vqacl/Partition_Q/*.json"))
    assert paths
    for path in paths:
        tasks = {task_of(record["question_type"], record["sent"]) for record in json.loads(path.read_text())}
        assert tasks == {path.stem.rpartition("_")[2]}
