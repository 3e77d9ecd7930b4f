"""Folders of a user's own, as they were downloaded or put together."""

import shutil

import pytest

from lavis_cl.datasets.readers.own import read_questions
from lavis_cl.errors import UserError
from tests.made_up_files import builder, write_json, write_photo


def row(image="a.jpg", question="Why?", task="t", **fields):
    return {"image": image, "question": question, "answer": "rain", "task": task} | fields


def write(root, **files):
    for name, rows in ({"train": [row()], "test": [row("b.jpg")]} | files).items():
        write_json(root / f"{name}.json", rows)


def counts(source, split="test"):
    return {key: len(records) for key, records in source.select(split).records.items()}


TWENTY = [row(f"{n}.jpg") for n in range(20)]


@pytest.mark.parametrize("name", ["validate", "Validation", "valid", "dev", "tuning"])
def test_a_validation_file_is_read_under_a_usual_name_or_by_its_key(tmp_path, name, caplog):
    write(tmp_path, train=TWENTY, **{name: [row("v.jpg")] * 3})
    source = builder("custom", tmp_path, val_file="tuning.json" if name == "tuning" else None)
    assert counts(source, "val") == {("train", "t"): 20, ("val", "t"): 3, ("test", "t"): 1} and not caplog.text


def test_holding_out_is_said_when_val_is_scored(tmp_path, caplog):
    write(tmp_path, train=TWENTY)
    source = builder("custom", tmp_path, val_fraction=0.5)
    assert counts(source)["train", "t"] == 20 and not caplog.text
    held = counts(source, "val")["val", "t"]
    assert f"{held} of the 20 training questions are held out" in caplog.text and "val_file" in caplog.text


def test_files_that_look_meant_for_us_are_named(tmp_path, caplog):
    write(tmp_path, train_2=[row()], val=[row("v.jpg")], dev=[row()], latest=[row()])
    (tmp_path / "test.xlsx").touch()
    builder("custom", tmp_path)
    assert ": dev.json, test.xlsx, train_2.json. " in caplog.text
    builder("custom", tmp_path, train_file="train.json", test_file="test.json")
    assert ": dev.json, val.json. " in caplog.text


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"choices": ["x", "y"], "answer": 1}, "choices"),
        ({"options": "x|y"}, "options"),
        ({"A": "x", "B": "y"}, "a"),
        ({"answer_2": "x"}, "answer_2"),
        ({"answers": ["x"]}, "answer"),
        ({"split": "test"}, "split"),
    ],
)
def test_a_field_that_looks_meant_for_us_is_named_once(tmp_path, caplog, fields, name):
    write(tmp_path, train=[row(split="train", answer_type="other", image_id=1, hint=""), row(**fields), row(**fields)])
    builder("custom", tmp_path)
    (message,) = caplog.messages
    assert f"the field '{name}'" in message


def test_a_copy_of_a_training_photo_is_noted(tmp_path, caplog):
    write(tmp_path, test=[row("copy.bmp"), row("alike.bmp"), row("copy.bmp", "How?")], train=[row("a.bmp")])
    assert builder("custom", tmp_path).info("test").note == "The user's own files."  # counting needs no images
    write_photo(tmp_path / "a.bmp", 1)
    shutil.copy(tmp_path / "a.bmp", tmp_path / "copy.bmp")
    data = bytearray((tmp_path / "a.bmp").read_bytes())
    data[100] ^= 1
    (tmp_path / "alike.bmp").write_bytes(data)
    note = builder("custom", tmp_path).info("test").note
    assert "1 held-out questions also occur in train" in note and note in caplog.text


def test_holding_out_notes_a_photo_that_is_parted_from_its_copy(tmp_path):
    write(tmp_path, train=TWENTY)
    for entry in TWENTY:
        write_photo(tmp_path / entry["image"], 0)
    source = builder("custom", tmp_path, val_fraction=0.5)
    assert f"{counts(source, 'val')['val', 't']} validation questions also occur" in source.info("val").note


def test_tasks_that_the_order_leaves_out_block_nothing(tmp_path, caplog):
    others = [row(task="u", id=1), row(task="u", id=1, answers=["x"] * 10), row(task="u", answer="")]
    many = [row(task=f"task {n}") for n in range(12)]
    write(tmp_path, train=[row(id=1), *others, *many], test=[row("b.jpg"), *others, row(task="only here")])
    source = builder("custom", tmp_path, task_order=["t"], answers="disjoint", val_fraction=0)
    assert counts(source) == {("train", "t"): 1, ("test", "t"): 1} and source.scorer == "text"
    assert "1 questions are left out" in caplog.text and "'only here'" in caplog.text


def test_letter_case_does_not_matter_in_the_order(tmp_path):
    rows = [row(task=task) for task in ("OPEN", "01", "no")]
    write(tmp_path, train=rows, test=rows)
    source = builder("custom", tmp_path, task_order=["No", "open", "01"])
    assert source.tasks == source.settings.task_order == ["no", "OPEN", "01"]
    with pytest.raises(UserError, match="twice"):
        builder("custom", tmp_path, task_order=["open", "OPEN"])


def test_ids_that_name_the_image_can_be_ignored(tmp_path):
    write(tmp_path, train=[row(id="0041"), row(question="How?", id="0041")])
    with pytest.raises(UserError, match=r"0041 is used already.*rename it.*datasets\.custom\.ignore_ids=true"):
        builder("custom", tmp_path)
    assert counts(builder("custom", tmp_path, ignore_ids=True))["train", "t"] == 2


def test_each_split_can_have_its_own_image_folder(tmp_path):
    write(tmp_path / "notes", train=[row()], test=[row()])
    write_photo(tmp_path / "one/a.jpg", 0), write_photo(tmp_path / "two/a.jpg", 200)
    files = {"train_file": "notes/train.json", "test_file": "notes/test.json", "cache_dir": str(tmp_path / "cache")}
    with pytest.raises(UserError, match=r"is missing.*test_images"):
        builder("custom", tmp_path, **files).build_benchmark()
    built = builder("custom", tmp_path, train_images="one", test_images="two", **files).build_benchmark()
    for split, folder in (("train", "one"), ("test", "two")):
        (image,) = built.splits[split]["t"].images.values()
        assert image.read() == (tmp_path / folder / "a.jpg").read_bytes()


def test_moved_data_can_keep_its_checksums(tmp_path):
    def checksums(source):
        return [parts["t"].manifest["content_sha256"] for parts in source.build_benchmark().splits.values()]

    old, new = tmp_path / "old", tmp_path / "new"
    write(old / "part")
    write_photo(old / "part/a.jpg", 0), write_photo(old / "part/b.jpg", 200)
    files = {"train_file": "part/train.json", "test_file": "part/test.json", "cache_dir": str(tmp_path / "cache")}
    before = checksums(builder("custom", old, **files))
    old.rename(new)
    source = builder("custom", new, **files)
    assert checksums(source) != before
    source.name_images_under(str(old))
    assert checksums(source) == before


def test_questions_to_ask_know_their_line(tmp_path):
    write_photo(image := tmp_path / "a.jpg", 0)
    (path := tmp_path / "ask.txt").write_text("Why?\n\nHow?\n")
    assert read_questions(path, image) == [(f"{path}, line 1", image, "Why?"), (f"{path}, line 3", image, "How?")]


def test_a_fault_in_a_guessed_validation_file_stops_only_a_run_that_scores_it(tmp_path, caplog):
    write(tmp_path, test=[row("b.jpg", id=1)], validation=[row("b.jpg", id=1)])
    source = builder("custom", tmp_path)
    assert counts(source)["test", "t"] == 1 and "validation.json" in caplog.text
    with pytest.raises(UserError, match=r"is also in .*validation\.json"):
        source.select("val")
