"""Ways for several experts to answer one question, on the validation split, with the experts of finished runs.

python run_scripts/try_mixtures.py PROJECT RUN... [KEY=VALUE ...]
"""

import json
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from lavis_cl.methods.dual_moe import vqa
from lavis_cl.methods.parts.ridge import RidgeRouter
from lavis_cl.metrics.answers import SCORERS
from lavis_cl.runners import commands
from lavis_cl.runners.config import ContinualConfig


def top(scores, temperature, k):
    best = scores.topk(k)
    return torch.zeros_like(scores).scatter(1, best.indices, (best.values / temperature).softmax(1))


def adapters(method, batch, weights):
    names = [vqa(e) for e in range(weights.shape[1])]
    with ExitStack() as hooks:
        for layer in method.backbone.adapters._layers.values():
            for name, column in zip(names, weights.T):
                hooks.enter_context(layer.lora_B[name].register_forward_hook(lambda m, i, o, c=column: o * c[:, None, None]))
        return method.answer_with(names, batch.features, batch.questions)


def queries(method, batch, weights):
    backbone, mixed = method.backbone, 0
    for expert, column in enumerate(weights.T):
        if column.any():
            with method.using(vqa(expert)):
                mixed = mixed + backbone.query(batch.features) * column[:, None, None]
    return method.answer_from(backbone.read(backbone.project(mixed), [*map(backbone.prompt, batch.questions)]))


def tried(method, ridge, batch):
    """Every variant's answers."""
    scores, backbone = torch.from_numpy(ridge.scores(batch.questions)).float(), method.backbone
    order, rows = scores.argsort(1, descending=True), range(len(batch))
    fused, own = [], []
    for expert in range(len(method.tasks)):
        with method.using(vqa(expert)):
            fused.append(backbone.fuse_questions(batch.features, batch.questions))
            own.append(method.answer_from(fused[-1]))
    found = {"lstm": [own[e][r] for r, e in enumerate(method.route(batch.questions))]}
    found["ridge"] = [own[order[r, 0]][r] for r in rows]
    bare = method.answer_with(None, batch.features, batch.questions)
    for least in (0.5, 0.7):
        found[f"bare below score {least}"] = [found["ridge"][r] if scores[r].max() >= least else bare[r] for r in rows]
    candidates = [[own[order[r, k]][r] for r in rows] for k in range(2)]
    likelihood = torch.zeros(2, *scores.shape)
    for expert in order[:, :2].unique().tolist():
        with method.using(vqa(expert)):
            for k, texts in enumerate(candidates):
                logits = backbone.decode(fused[expert], texts)
                likelihood[k, :, expert] = (-logits.cross_entropy() * logits.mask.sum(1)).exp()
    for temperature in (0.1, 0.3, 1.0):
        weights = top(scores, temperature, 2)
        best = (likelihood * weights).sum(2).argmax(0)
        found[f"probabilities top2 T={temperature}"] = [candidates[best[r]][r] for r in rows]
        for k in (2, len(own)) if temperature == 0.3 else (2,):
            found[f"adapters top{k} T={temperature}"] = adapters(method, batch, top(scores, temperature, k))
            if hasattr(backbone, "query"):
                found[f"queries top{k} T={temperature}"] = queries(method, batch, top(scores, temperature, k))
    return [{name: [texts[r]] for name, texts in found.items()} | {"oracle": [o[r] for o in own]} for r in rows]


project, *rest = sys.argv[1:]
options, table = [a for a in rest if not Path(a).is_dir()], defaultdict(lambda: defaultdict(list))
for run in (a for a in rest if Path(a).is_dir()):
    config = ContinualConfig(project, [f"model.checkpoint={run}", "run.eval_split=val", *options])
    benchmark = config.builder.build_benchmark(config.builder.select("val"))
    with commands._runner(config, benchmark) as runner:
        runner.model.load_checkpoint(run)
        ridge = RidgeRouter(config.model.method.ridge_penalty, config.model.method.ridge_temperature)
        for task in runner.model.method.tasks:
            ridge.learn([r.question for r in benchmark.splits["train"][task].records])
        for split in ("val", "compositional"):
            means = defaultdict(list)
            for part in benchmark.splits[split].values():
                lines = runner.sources["eval"].map(partial(tried, runner.model.method, ridge), part.images, part.records, split)
                for name in lines[0]:
                    score = SCORERS[benchmark.scorer]
                    means[name].append(fmean(max(score(t, r.answers) for t in line[name]) for line, r in zip(lines, part.records)))
            for name, values in means.items():
                table[name][split].append(round(100 * fmean(values), 1))
for name, splits in table.items():
    print(f"{name:28}", *(f"{split} {fmean(v):.1f} {v}" for split, v in splits.items()))
