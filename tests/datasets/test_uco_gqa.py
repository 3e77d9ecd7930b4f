import pytest
from omegaconf import OmegaConf

from lavis_cl.datasets.uco_gqa import UCoGQABuilder
from lavis_cl.errors import UserError
from tests.made_up_files import gqa_entry, write_gqa

TRAIN = {f"0{n}": gqa_entry(str(n // 2)) for n in range(80)}
TEST = {
    "00101448": gqa_entry("n1", "positionChoose"),
    "900": gqa_entry("n1", "existAnd"),
    "901": gqa_entry("n1", balanced=False),
}


def select(root, **settings):
    return UCoGQABuilder(OmegaConf.create({"data_type": "images", "root": str(root), **settings})).select_records()


def test_official_files(tmp_path):
    write_gqa(tmp_path, train_balanced=TRAIN, val_balanced={"7": gqa_entry("500")}, testdev_balanced=TEST)
    records = select(tmp_path)
    assert {key: len(group) for key, group in records.items()} == {
        ("train", "color"): 80,
        ("val", "color"): 1,
        ("test", "relation"): 1,
    }
    assert records["test", "relation"][0].id == "00101448"


def test_without_a_validation_file_whole_images_are_held_out(tmp_path):
    write_gqa(tmp_path, train=TRAIN, test=TEST)
    records = select(tmp_path, val_fraction=0.25)
    train, val = ({record.image for record in records[split, "color"]} for split in ("train", "val"))
    assert not train & val and len(train | val) == 40 and 4 <= len(val) <= 16


def test_a_cap_keeps_the_same_records_whatever_the_order_of_the_file(tmp_path):
    write_gqa(tmp_path, train=TRAIN, test=TEST)
    first = select(tmp_path, max_train_per_task=10)["train", "color"]
    write_gqa(tmp_path, train=dict(reversed(TRAIN.items())))
    assert len(first) == 10 and first == select(tmp_path, max_train_per_task=20)["train", "color"][:10]


def test_a_question_in_both_train_and_test_is_refused(tmp_path):
    write_gqa(tmp_path, train=TRAIN, test={"05": gqa_entry("n1")})
    with pytest.raises(UserError, match=r"question 05 .* train and test"):
        select(tmp_path, val_fraction=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    write_gqa(tmp_path, train=TRAIN, test=TEST)
    expected, path = select(tmp_path), tmp_path / "train_questions.json"
    path.write_text(path.read_text(), encoding)
    assert select(tmp_path) == expected


@pytest.mark.real_data
def test_counts_of_the_real_sample(real_data):
    records = select(real_data / "gqa", val_fraction=0)
    assert [len(records["train", task]) for task in UCoGQABuilder.TASKS] == [154, 157, 110, 134, 304, 167, 1617]
    assert [len(records["test", task]) for task in UCoGQABuilder.TASKS] == [62, 65, 55, 61, 146, 82, 720]
