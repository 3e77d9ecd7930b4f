"""`custom` on data as the field publishes it."""

import json

import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from lavis_cl.datasets.readers.choices import INSTRUCTION
from lavis_cl.datasets.readers.conversations import Numbering
from lavis_cl.errors import UserError
from lavis_cl.runners import driver
from lavis_cl.runners.experiment import Experiment
from tests.made_up_files import builder, write_json, write_photo
from tests.tiny_runs import predictions

PLAIN = [
    {"image": "a.png", "question": "How many?", "answer": "3"},
    {"image": "b.png", "question": "Why?", "answer": "None"},
]


@pytest.fixture
def root(tmp_path):
    for shade, name in enumerate(("a.png", "b.png", "000000000007.jpg")):
        write_photo(tmp_path / name, 60 * shade)
    return tmp_path


def read(root, rows=None, split="train", **settings):
    for name in ("train", "test") if rows is not None else ():
        write_json(root / f"{name}.json", rows)
    return builder("custom", root, task="t", **settings).select().records[split, "t"]


def contents(records):
    return sorted((r.image.removeprefix("images/"), r.question, *r.answers) for r in records)


def llava(*texts, **fields):
    return {"conversations": [{"from": ("human", "gpt")[n % 2], "value": t} for n, t in enumerate(texts)], **fields}


def chat(row, image):
    asked = [image, {"type": "text", "text": row["question"]}]
    return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": row["answer"]}]}


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([llava(f"<image>\n{r['question']}", r["answer"], image=r["image"], id="same") for r in PLAIN], {}),
        ([llava(f"{r['question']}\n<image>", r["answer"], image=[r["image"]]) for r in PLAIN], {}),
        ([{"question_id": 7, "image": r["image"], "text": r["question"], "answer": r["answer"]} for r in PLAIN], {}),
        ([chat(r, {"type": "image", "image": r["image"]}) for r in PLAIN], {}),
        ([chat(r, {"type": "image"}) | {"images": [r["image"]]} for r in PLAIN], {}),
        ({"version": 1, "data": PLAIN}, {"records_key": "data"}),
        (
            [
                {"Img Name": r["image"], "q": r["question"], "answer": "x", "gt": r["answer"], "lang": lang}
                for r in PLAIN
                for lang in ("en", "zh")
            ],
            {"fields": {"image": "Img Name", "question": "q", "answer": "gt"}, "where": {"lang": "en"}},
        ),
    ],
)
def test_each_form_of_json_gives_the_plain_records(root, rows, settings):
    assert contents(read(root, rows, **settings)) == sorted(tuple(row.values()) for row in PLAIN)


def embedded(root):
    return pyarrow.Table.from_pylist(
        [r | {"image": {"bytes": (root / r["image"]).read_bytes(), "path": r["image"]}} for r in PLAIN]
    )


def as_parquet(root):
    for split in ("train", "test"):
        parquet.write_table(embedded(root), root / f"{split}.parquet")
    return {}


def as_excel(root):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for row in (["My questions"], ["Image", "Question", "Answer"], ["a.png", "How many?", 3], [], PLAIN[1].values()):
        (book["rows"] if "rows" in book else book.create_sheet("rows")).append(list(row))
    for split in ("train", "test"):
        book.save(root / f"{split}.xlsx")
    return {}


def as_hub_folder(root):
    (root / "set/data").mkdir(parents=True)
    for split in ("train", "validation"):
        parquet.write_table(embedded(root), root / f"set/data/{split}-00000-of-00001.parquet")
    return {"dataset": "set", "test_split": "validation"}


def as_saved_dataset(root):
    from datasets import Dataset, DatasetDict, Image

    table = Dataset(embedded(root)).cast_column("image", Image())
    DatasetDict(train=table, test=table).save_to_disk(root / "set")
    return {"dataset": "set"}


@pytest.mark.parametrize("write", [as_parquet, as_excel, as_hub_folder, as_saved_dataset])
def test_tables_and_data_sets_give_the_plain_records_and_the_images(root, write):
    settings, photo = write(root), (root / "a.png").read_bytes()
    if write is not as_excel:
        (root / "a.png").unlink()
    shards = builder("custom", root, task="t", **settings).build_benchmark().splits["train"]["t"]
    assert contents(shards.records) == sorted(tuple(row.values()) for row in PLAIN)
    assert shards.images[min(shards.images)].read() == photo


def test_a_workbook_beside_its_export_is_not_read(root):
    as_excel(root)
    (root / "val.xlsx").write_bytes((root / "test.xlsx").read_bytes())
    assert len(read(root, PLAIN[:1])) == 1 and builder("custom", root, task="t").held_out


def test_a_conversation_trains_whole_and_is_scored_turn_by_turn(root):
    rows = [
        llava("<image>\nWhat?", "1. one\r\n  2. two", "And?", "no", image="a.png", id="a"),
        llava("2 + 2?", "4", id="a"),
    ]
    read(root, rows)
    shards = builder("custom", root, task="t").build_benchmark().splits
    text_only, whole = shards["train"]["t"].records
    assert (whole.target, whole.follow_ups) == ("1. one\n  2. two", (("And?", "no"),))
    assert shards["train"]["t"].images[text_only.image].read() == b""
    assert {r.question: r.history for r in shards["test"]["t"].records} == {
        "2 + 2?": (),
        "What?": (),
        "And?": (("What?", whole.target),),
    }


def test_plain_rows_keep_line_breaks_only_on_request(root):
    rows = [PLAIN[0] | {"answer": "a\nb"}]
    assert [read(root, rows, keep_line_breaks=keep)[0].target for keep in (False, True)] == ["a b", "a\nb"]


@given(st.lists(st.sampled_from(["a", "a#2", "a#2#2", "b"])))
def test_numbered_ids_are_distinct(ids):
    assert len({*map(Numbering(), ids)}) == len(ids)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([llava("<image>\nWhat?", "it")], "'image' is missing"),
        ([llava("What?", "it", "And?", image="a.png")], "must alternate"),
        ([llava("What?", "it", image=["a.png", "b.png"])], "one image"),
        ([llava("What?", "it", "<image> And?", "so", image="a.png")], "one <image>"),
        ([llava(*["a", "b"] * 1001, image="a.png")], "limit is 1,000"),
        ({"data": PLAIN}, "records_key=data"),
    ],
)
def test_a_faulty_conversation_is_refused(root, rows, message):
    with pytest.raises(UserError, match=f"train.json, line 1: .*{message}"):
        read(root, rows)


def choices(root, answers, options=("cat", "dog", "owl"), **settings):
    rows = [
        {"image": "a.png", "question": f"Which {n}?", "choices": options, "answer": a} for n, a in enumerate(answers)
    ]
    return sorted(read(root, rows, multiple_choice=True, **settings), key=lambda record: record.question)


@pytest.mark.parametrize("answers", [["A", "c"], [0, 2], [1, 3], ["Cat", "owl"], ["(A)", "owl"]])
@pytest.mark.parametrize(
    "options",
    [["cat", "dog", "owl"], "cat|dog|owl", ["A. cat", "B. dog", "C. owl"], {"A": "cat", "B": "dog", "C": "owl"}],
)
def test_an_answer_is_a_letter_an_index_or_the_text(root, answers, options):
    first, second = choices(root, answers, options)
    assert (first.question, first.instruction) == ("Which 0?\nA. cat\nB. dog\nC. owl", INSTRUCTION)
    assert (first.answers, second.answers) == (("A",), ("C",))


@pytest.mark.parametrize(
    ("answers", "options"),
    [([1, 2], ["x", "y", "z"]), ([0, 3], ["x", "y", "z"]), ([1, 3], ["3", "2", "1"]), (["A"], ["B", "A"])],
)
def test_an_answer_that_can_be_read_in_two_ways_is_refused(root, answers, options):
    with pytest.raises(UserError, match="answer_format"):
        choices(root, answers, options)


def test_the_keys_that_the_docs_give_for_a_okvqa_and_scienceqa(root):
    row = {
        "image_id": 7,
        "question": "Which?",
        "choices": ["x", "y"],
        "correct_choice_idx": 1,
        "direct_answers": ["y"] * 10,
    }
    keys = {"fields": {"image": "image_id", "answer": "correct_choice_idx"}, "image_name": "{:0>12}.jpg"}
    assert contents(read(root, [row], multiple_choice=True, answer_format="index0", **keys)) == [
        ("000000000007.jpg", "Which?\nA. x\nB. y", "B")
    ]
    row = {"image": None, "question": "Which?", "choices": ["x", "y"], "answer": 0, "hint": "Think."}
    (record,) = read(root, [row], multiple_choice=True, optional_images=True, fields={"context": "hint"})
    assert (record.image, record.question) == ("", "Context: Think.\nWhich?\nA. x\nB. y")


def test_each_task_can_have_a_data_set_of_its_own(root):
    for shade, folder in enumerate(("one", "two")):
        write_photo(root / folder / "pictures/a.png", 90 * shade)
        for split in ("train", "test"):
            write_json(root / folder / f"{split}.json", [PLAIN[0] | {"id": split, "task": "other"}])
    tasks = {
        "boxes": {"folder": "one", "scorer": "box", "instruction": "Point.", "max_answer_tokens": 40},
        "words": {"folder": "two"},
    }
    built = builder("custom", root, images="pictures", tasks=tasks).build_benchmark()
    assert (built.info.task_scorers, built.info.answer_tokens) == ({"boxes": "box", "words": "text"}, {"boxes": 40})
    parts = built.splits["test"].values()
    assert [part.records[0].instruction for part in parts] == ["Point.", None]
    assert (
        len({name for part in parts for name in part.images})
        == len({image.sha256 for part in parts for image in part.images.values()})
        == 2
    )


def test_missing_images_are_listed_at_once_or_left_out_and_counted(root):
    rows = [*PLAIN, *(PLAIN[0] | {"image": f"gone{n}.png"} for n in range(5))]
    read(root, rows)
    with pytest.raises(UserError, match=r"5 images are missing.*skip_missing_images") as error:
        builder("custom", root, task="t").build_benchmark()
    with open(str(error.value).partition("in all, and ")[2].partition(" lists")[0]) as listing:
        assert listing.read().split() == [str(root / row["image"]) for row in rows[2:]]
    info = builder("custom", root, task="t", skip_missing_images=True).build_benchmark().info
    assert info.missing_images == {"train": {"t": 5}, "test": {"t": 5}} and "10 questions" in info.note


def test_two_pictures_with_one_name_stay_apart(root):
    for shade, task in enumerate("ab"):
        write_photo(root / task / "images/a.png", 90 * shade + 7)
        for split in ("train", "test"):
            write_json(root / task / f"notes/{split}.json", PLAIN[:1])
    tasks = {task: {"folder": f"{task}/notes", "images": "../images"} for task in "ab"}
    parts = builder("custom", root, tasks=tasks).build_benchmark().splits["test"]
    assert all(
        part.images[part.records[0].image].read() == (root / task / "images/a.png").read_bytes()
        for task, part in parts.items()
    )

    parquet.write_table(embedded(root), root / "train.parquet")
    write_json(root / "test.json", PLAIN[:1])
    write_photo(root / "a.png", 222)
    splits = builder("custom", root, task="t").build_benchmark().splits
    (photo,) = splits["test"]["t"].images.values()
    assert photo.read() == (root / "a.png").read_bytes() != splits["train"]["t"].images["a.png"].read()


def test_options_that_differ_in_case_alone_are_told_apart(root):
    assert [record.target for record in choices(root, ["aa", "B. Aa"], ["AA", "Aa", "aa", None])] == ["C", "B"]


@pytest.mark.parametrize("text", ["Why?", "<image> Why?"])
def test_an_image_under_another_name_is_not_dropped(root, text):
    with pytest.raises(UserError, match="'image'"):
        read(root, [{"image_path": "a.png", "text": text, "answer": "so"}])


@pytest.mark.slow
@pytest.mark.real_data
def test_the_domains_give_one_matrix_in_every_format(real_data, tmp_path):
    def embed(path):  # as the datasets library does
        return {"bytes": path.read_bytes(), "path": path.name}

    for split in ("train", "test"):
        rows = [json.loads(line) for line in (real_data / f"domains/{split}.jsonl").read_text().splitlines()]
        turns = [
            llava(f"<image>\n{r['question']}", r["answer"], **{k: r[k] for k in ("id", "image", "task")}) for r in rows
        ]
        write_json(tmp_path / f"{split}.json", turns)
        embedded = [r | {"image": embed(real_data / "domains" / r["image"])} for r in rows]
        parquet.write_table(pyarrow.Table.from_pylist(embedded), tmp_path / f"{split}.parquet")
    for task in ("medical", "aerial", "diagrams"):
        (tmp_path / task).symlink_to(real_data / "domains" / task)
    found = []
    for kind, folder in (("jsonl", real_data / "domains"), ("json", tmp_path), ("parquet", tmp_path)):
        files = [f"datasets.custom.{split}_file={folder}/{split}.{kind}" for split in ("train", "test")]
        run = ["model.method.name=vanilla", "run.max_epoch=1", f"run.output_dir={tmp_path}/{kind}"]
        options = [f"datasets.custom.root={folder}", *files, *run]
        matrix = driver.train(Experiment("projects/custom/blip2_tiny.yaml", options)).matrix
        found.append((matrix, {line["id"]: line["prediction"] for line in predictions(tmp_path / kind, "task_03")}))
    assert found[0] == found[1] == found[2] and any(found[0][0][-1]) and len(found[0][1]) == 600
