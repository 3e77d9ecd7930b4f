"""Times `lavis-cl prepare` and a restart on two ranks, on made-up files of a tenth of VQA v2's size and of all of it.

The images are a few pixels wide, so the figures leave out the decoding of real photos. The last line is JSON.
"""

import argparse
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

CHECKOUT = Path(__file__).parents[1]
QUESTIONS_PER_IMAGE = 5.4
KINDS = ("what", "where is the", "is", "do", "how many", "is he", "what color", "what kind of", "what time", "why")


def write_data(root: Path, questions: int) -> None:
    rng, photo = random.Random(0), io.BytesIO()
    Image.new("RGB", (8, 8)).save(photo, "JPEG")
    images: list[dict[str, Any]] = []
    for part, share in (("train2014", 2 / 3), ("val2014", 1 / 3)):
        (root / "images" / part).mkdir(parents=True)
        first, count = len(images), round(share * questions)
        for id in range(first, first + int(count / QUESTIONS_PER_IMAGE) + 1):
            name = f"COCO_{part}_{id:012d}.jpg"
            (root / "images" / part / name).write_bytes(photo.getvalue())
            split = "train" if part == "train2014" else rng.choice(["val", "test", *["restval"] * 6])
            captions = [{"raw": "A caption. " * 5, "tokens": ["word"] * 10, "imgid": id, "sentid": id}] * 5
            images.append({"cocoid": id, "filepath": part, "filename": name, "split": split, "sentences": captions})
        asked, annotated = [], []
        for index in range(count):
            image, kind = first + int(index / QUESTIONS_PER_IMAGE), rng.choice(KINDS)
            ids = {"image_id": image, "question_id": 1000 * image + index % 1000}
            answers = [
                {"answer": f"answer {rng.randrange(30000)}", "answer_confidence": "yes", "answer_id": n}
                for n in range(1, 11)
            ]
            asked.append(json.dumps(ids | {"question": f"{kind} thing number {index} in the picture?"}))
            annotated.append(json.dumps(ids | {"question_type": kind, "answer_type": "other", "answers": answers}))
        (root / f"v2_OpenEnded_mscoco_{part}_questions.json").write_text(f'{{"questions": [{",".join(asked)}]}}')
        (root / f"v2_mscoco_{part}_annotations.json").write_text(f'{{"annotations": [{",".join(annotated)}]}}')
    (root / "dataset_coco.json").write_text(json.dumps({"images": images}))
    categories = {Path(image["filename"]).stem: rng.randrange(1, 80) for image in images}
    (root / "ImgId_cate_map.json").write_text(json.dumps(categories))


def run_cli(*arguments: str) -> dict[str, float]:
    started = time.monotonic()
    code = "import sys; from lavis_cl.cli import main; sys.exit(main())"
    process = subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("error: lavis-cl failed")
    return {"seconds": round(time.monotonic() - started, 1), "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}


def measure(questions: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:  # apart, as a child's peak memory starts from its parent's
            pool.submit(write_data, Path(folder), questions).result()
        options = (f"datasets.vqacl.root={folder}", f"datasets.vqacl.cache_dir={folder}/cache")
        project = CHECKOUT / "projects/vqacl/blip2_flant5xl.yaml"
        built = run_cli("prepare", "--cfg-path", str(project), "--options", *options)
        return {"questions": questions, **built, "restart": restart(str(project), *options, "run.device=cpu")}


def restart(*arguments: str) -> list[dict[str, float]]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--local-addr=127.0.0.1"]
    launcher += ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run([*launcher, CHECKOUT / "benchmarks/restart.py", *arguments], capture_output=True, check=True)
    return sorted(map(json.loads, re.findall(rb"\{.*?}", done.stdout)), key=lambda rank: rank["rank"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=660_000)
    questions = parser.parse_args().questions
    start_up, small, large = (
        run_cli("prepare", "--cfg-path", str(CHECKOUT / "projects/scenes/baselines.yaml"), "--counts-only"),
        measure(questions // 10),
        measure(questions),
    )
    ratio = (large["seconds"] - start_up["seconds"]) / (small["seconds"] - start_up["seconds"])
    print(json.dumps({"start_up": start_up, "small": small, "large": large, "ratio_after_start_up": round(ratio, 1)}))


if __name__ == "__main__":
    main()
