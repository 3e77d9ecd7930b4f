"""Drives a method's hooks by hand, and works out reference values: one sample at a time, so without padding or masks,
and in float64 with SciPy."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, rel_entr, softmax

from lavis_cl.methods import Step
from lavis_cl.runners.task_data import CurrentTask


def array(tensor):
    return tensor.detach().double().numpy()


def kl(teacher, student):
    return rel_entr(softmax(teacher, -1), softmax(student, -1)).sum(-1).mean()


def near(value):
    return pytest.approx(value, rel=2e-3, abs=1e-6)


class Lab:
    def __init__(self, runner):
        self.runner, self.model = runner, runner.model
        self.method, self.backbone, self.adapters = self.model.method, self.model.backbone, self.model.backbone.adapters
        self.batches = []  # per task, all of its training data

    def begin(self):
        """Begins the next task, and returns all its data as one batch."""
        name, data = self.runner.tasks[len(self.method.tasks)], self.runner.benchmark
        self.task = CurrentTask(name, [data.splits["train"][name]], data.unlabelled, self.model, self.runner.sources)
        self.model.add_task(name)
        self.method.begin_task(self.task)
        self.batches.append(self.task.load([self.task.sample(record) for record in self.task.records]))
        return self.batches[-1]

    @torch.no_grad()
    def move(self, parameters=None):
        """Stands in for training."""
        for parameter in parameters or (p for group, _ in self.method.parameter_groups() for p in group):
            parameter.add_(0.1 * torch.randn_like(parameter))

    @torch.no_grad()
    def step(self, number=1, total=1):
        notes = [note for update in self.method.updates() for note in update(self.batches[-1]).notes]
        self.method.after_step(Step(self.batches[-1].records, notes, number, total))

    def learn(self):
        """A whole task."""
        batch = self.begin()
        self.move()
        self.step()
        self.report = self.method.end_task(self.task)
        return batch

    def terms(self):
        """Of each update, on the current task's batch."""
        losses = (update(self.batches[-1]) for update in self.method.updates())
        return [{name: term.item() for name, term in loss.terms.items()} for loss in losses]

    def snapshot(self, name, of="vqa"):
        self.adapters.add(name, copy_of=of)
        return name

    def vector(self, adapter):
        return np.concatenate([array(p).ravel() for p in self.adapters.parameters(adapter).values()])

    def fused(self, adapters, batch, questions=None):
        """Per sample."""
        with self.method.using(adapters):
            asked = enumerate(questions or batch.questions)
            return [self.backbone.encode_questions(batch.features[[row]], [question]) for row, question in asked]

    def outputs(self, adapters, batch):
        """Per sample, the `TokenLogits` of its target. The tiny BLIP-2 has no adapter in its decoder."""
        return [self.backbone.decode(f, [t]) for f, t in zip(self.fused(adapters, batch), batch.targets, strict=True)]

    def logits(self, adapters, batch):
        return [array(output.logits[0]) for output in self.outputs(adapters, batch)]

    def log_probs(self, adapters, batch):
        """Per sample, of each token of its target."""
        rows = ((log_softmax(array(o.logits[0]), -1), o.targets[0].tolist()) for o in self.outputs(adapters, batch))
        return [table[range(len(tokens)), tokens] for table, tokens in rows]

    def ce(self, adapters, batch):
        return np.mean([-tokens.mean() for tokens in self.log_probs(adapters, batch)])

    def self_labelled(self, teacher, student, batch, questions):
        """Per sample, both adapters' logits along the teacher's greedy answer."""
        pairs = []
        for taught, own in zip(*(self.fused(name, batch, questions) for name in (teacher, student)), strict=True):

            def logits(fused, tokens):
                ids = torch.tensor([tokens])
                return array(self.backbone.decode_tokens(fused, ids, torch.ones_like(ids)).logits[0])

            tokens = []
            while len(tokens) < 10 and self.backbone.end_token_id not in tokens:
                tokens.append(int(logits(taught, [*tokens, 0])[-1].argmax()))
            pairs.append((logits(taught, tokens), logits(own, tokens)))
        return pairs
