"""Folders of a user's own, as they were downloaded or put together."""

import pytest

from lavis_cl.commands.ask import read_file
from lavis_cl.errors import UserError
from tests.made_up_files import opened, outline, selected, write_json, write_photo


def row(image="a.jpg", question="Why?", task="t", **fields):
    return {"image": image, "question": question, "answer": "rain", "task": task} | fields


def write(root, **files):
    for name, rows in ({"train": [row()], "test": [row("b.jpg")]} | files).items():
        write_json(root / f"{name}.json", rows)


def counts(root, split="test", **settings):
    return {split: by_task["t"][0] for split, by_task in outline("custom", root, split, **settings).counts.items()}


TWENTY = [row(f"{n}.jpg") for n in range(20)]


@pytest.mark.parametrize("name", ["validate", "Validation", "valid", "dev", "tuning"])
def test_a_validation_file_is_read_under_a_usual_name_or_by_its_key(tmp_path, name, caplog):
    write(tmp_path, train=TWENTY, **{name: [row("v.jpg")] * 3})
    found = counts(tmp_path, "val", val_file="tuning.json" if name == "tuning" else None)
    assert found == {"train": 20, "val": 3, "test": 1} and not caplog.text


def test_holding_out_is_said_when_val_is_scored(tmp_path, caplog):
    write(tmp_path, train=TWENTY)
    assert counts(tmp_path, val_fraction=0.5)["train"] == 20 and not caplog.text
    held = counts(tmp_path, "val", val_fraction=0.5)["val"]
    assert f"{held} of the 20 training questions are held out" in caplog.text and "val_file" in caplog.text


def test_files_that_look_meant_for_us_are_named(tmp_path, caplog):
    write(tmp_path, train_2=[row()], val=[row("v.jpg")], dev=[row()], latest=[row()])
    (tmp_path / "test.xlsx").touch()
    outline("custom", tmp_path)
    assert ": dev.json, test.xlsx, train_2.json. " in caplog.text
    outline("custom", tmp_path, train_file="train.json", test_file="test.json")
    assert ": dev.json, val.json. " in caplog.text
    caplog.clear()
    outline("custom", tmp_path, "val", train_file="train.json", val_file="val.json")  # as `learn` with no --test
    assert "Not read" not in caplog.text


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"answer_2": "x"}, "answer_2"),
        ({"answers": ["x"]}, "answer"),
        ({"split": "test"}, "split"),
        ({"image_2": "b.jpg"}, "image_2"),
        ({"option_a": "x"}, "option_a"),
        ({"video": "a.mp4"}, "video"),
        ({"instruction": "Be brief."}, "instruction"),
        ({"history": [["Who?", "me"]]}, "history"),
        ({"rejected": "sun"}, "rejected"),
        ({"answer.1": "x"}, "answer.1"),
        ({"answer_a": "x"}, "answer_a"),
        ({"answer_bbox": [1, 2, 3, 4]}, "answer_bbox"),
        ({"input": "It is wet."}, "input"),
        ({"history": '[["Who?", "me"]]'}, "history"),
        ({"messages": [{"role": "user", "content": "Who?"}]}, "messages"),
    ],
)
def test_a_field_that_would_change_the_meaning_is_refused_with_a_way_out_that_works(tmp_path, fields, name):
    first = row(split="train", answers=["rain"], answer_type="x", image_id=1, hint="")
    write(tmp_path, train=[first, row(**fields)], test=[row("b.jpg", answers=["rain"])])
    with pytest.raises(UserError, match=rf"train\.json, line 1: .*'{name}'.*ignore_fields=\[{name}]"):
        outline("custom", tmp_path)
    assert counts(tmp_path, ignore_fields=[name])["train"] == 2


def test_one_file_for_all_splits_is_parted_by_its_field(tmp_path):
    write_json(
        tmp_path / "all.json", [row(f"{n}.jpg", split=s) for n, s in enumerate(["train", "Test", "train", "dev"])]
    )
    files = {f"{split}_file": "all.json" for split in ("train", "val", "test")}
    assert counts(tmp_path, **files) == {"train": 2, "test": 1, "val": 1}


def test_tasks_that_the_order_leaves_out_block_nothing(tmp_path, caplog):
    others = [row(task="u", id=1), row(task="u", id=1, answers=["x"] * 10), row(task="u", answer="")]
    many = [row(task=f"task {n}") for n in range(12)]
    write(tmp_path, train=[row(id=1), *others, *many], test=[row("b.jpg"), *others, row(task="only here")])
    keys = {"task_order": ["t"], "answers": "disjoint", "val_fraction": 0}
    assert selected("custom", tmp_path, **keys).keys() == {("train", "t"), ("test", "t")}
    assert outline("custom", tmp_path, **keys).scorer == "text"
    assert "1 questions are left out" in caplog.text and "'only here'" in caplog.text


def test_letter_case_does_not_matter_in_the_order(tmp_path):
    rows = [row(task=task) for task in ("OPEN", "01", "no")]
    write(tmp_path, train=rows, test=rows)
    assert outline("custom", tmp_path, task_order=["No", "open", "01"]).tasks == ["no", "OPEN", "01"]
    with pytest.raises(UserError, match="twice"):
        outline("custom", tmp_path, task_order=["open", "OPEN"])


def test_ids_that_name_the_image_can_be_ignored(tmp_path):
    write(tmp_path, train=[row(id="0041"), row(question="How?", id="0041")])
    with pytest.raises(UserError, match=r"0041 is also in.*rename it.*datasets\.custom\.ignore_ids=true"):
        outline("custom", tmp_path)
    assert counts(tmp_path, ignore_ids=True)["train"] == 2


def test_each_split_can_have_its_own_image_folder(tmp_path):
    write(tmp_path / "notes", train=[row()], test=[row(question="How?")])
    write_photo(tmp_path / "one/a.jpg", 0), write_photo(tmp_path / "two/a.jpg", 200)
    files = {"train_file": "notes/train.json", "test_file": "notes/test.json", "cache_dir": str(tmp_path / "cache")}
    with pytest.raises(UserError, match=r"is missing.*test_images"):
        opened("custom", tmp_path, **files)
    built = opened("custom", tmp_path, train_images="one", test_images="two", **files)
    for split, folder in (("train", "one"), ("test", "two")):
        (image,) = built.splits[split]["t"].images.values()
        assert image.read() == (tmp_path / folder / "a.jpg").read_bytes()


def test_moved_data_keeps_its_checksums(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    write(old / "part")
    write_photo(old / "part/a.jpg", 0), write_photo(old / "part/b.jpg", 200)
    files = {"train_file": "part/train.json", "test_file": "part/test.json", "cache_dir": str(tmp_path / "cache")}
    before = opened("custom", old, **files).checksums
    old.rename(new)
    assert opened("custom", new, **files).checksums == before


def test_questions_to_ask_know_their_line(tmp_path):
    write_photo(image := tmp_path / "a.jpg", 0)
    (path := tmp_path / "ask.txt").write_text("Why?\n\nHow?\n")
    assert read_file(path, [image]) == [(f"{path}, line 1", [image], "Why?"), (f"{path}, line 3", [image], "How?")]


def test_a_fault_in_a_validation_file_that_nobody_named_stops_only_a_run_that_scores_it(tmp_path, caplog):
    write(tmp_path, test=[row("b.jpg", id=1)], validation=[row("b.jpg", id=1)])
    assert counts(tmp_path)["test"] == 1 and "validation.json" in caplog.text
    with pytest.raises(UserError, match=r"validation\.json.* is also in .*test\.json"):
        counts(tmp_path, "val")
