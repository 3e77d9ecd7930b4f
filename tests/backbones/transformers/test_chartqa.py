"""The command of benchmarks/README.md, with a small random model of SmolVLM's family and made-up charts."""

import json
import re
from unittest.mock import patch

import pytest
from PIL import Image

from lavis_cl.backbones.transformers.vlm.chat import Chat
from lavis_cl.cli import main
from tests.tiny_runs import CHECKOUT

pytestmark = pytest.mark.slow

PROMPT = "Follow these rules:\n-Don\u2019t say [1, 2] or 1:4.\nQuestion: {question}"


def test_the_project_gives_the_model_the_prompt_as_typed_and_scores_by_relaxed_accuracy(small_vlm, tmp_path, capsys):
    rows = []
    for task, color, answer in (("human", "red", "104"), ("human", "lime", "90"), ("augmented", "blue", "100")):
        Image.new("RGB", (64, 48), color).save(tmp_path / f"{color}.png")
        rows.append({"image": f"{color}.png", "question": "How many?", "answer": answer, "task": task})
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = [f"datasets.custom.root={tmp_path}", f"model.prompt={PROMPT}", f"run.output_dir={tmp_path / 'out'}"]
    options += [f"model.pretrained={small_vlm('idefics3')['pretrained']}", "run.device=cpu"]
    project = str(CHECKOUT / "projects/chartqa/smolvlm_cpu.yaml")
    with (
        patch.object(Chat, "prompt_ids", autospec=True, side_effect=Chat.prompt_ids) as given,
        patch("lavis_cl.backbones.Backbone.generate_texts", lambda _, encoded, __: ["101"] * len(encoded.mask)),
    ):
        assert main(["evaluate", "--bare", "--cfg-path", project, "--options", *options]) == 0
    wanted = PROMPT.format(question="How many?") + "\nAnswer the question using a single word or phrase."
    assert given.call_args.args[1] == wanted
    assert re.search(r"human +2 +50.00 .*\naugmented +1 +100.00 .*\nmean +3 +75.00 ", capsys.readouterr().out)
