"""Layered-LoRA, MoE-Adapters and CL-MoE."""

from unittest.mock import patch

import numpy as np
import torch
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.special import softmax

from tests.lab import array


def traffic(lab, first, last, batch):
    """The input of the layer `first`, and the input and final output of `last`, while the method answers."""
    seen = {}
    first, last = map(lab.backbone.get_submodule, (first, last))
    encode = lab.backbone.encode_prompts

    def watched(*arguments):  # so that these hooks come after the method's own
        with (
            first.register_forward_pre_hook(lambda _, inputs: seen.update(start=inputs[0])),
            last.register_forward_hook(lambda _, inputs, output: seen.update(input=inputs[0], output=output)),
        ):
            return encode(*arguments)

    with patch.object(lab.backbone, "encode_prompts", watched):
        lab.answers = lab.model.answer(batch.features, batch.questions)
    added = array(seen["output"]) - array(seen["input"]) @ array(last.weight).T - array(last.bias)
    return array(seen["start"]), added


def test_layered_lora_sums_all_pairs_and_trains_the_newest(lab):
    lab = lab("layered_lora", "model.lora.scale=0.5")
    lab.learn()
    first, batch = lab.vector("layer_0"), lab.learn()
    assert (lab.vector("layer_0") == first).all()
    name = lab.backbone.adapter_layers()[0]
    x, added = traffic(lab, name, name, batch)
    key = lab.backbone.stored_name(name)
    factors = [[array(lab.adapters.parameters(f"layer_{i}")[f"{key}.lora_{f}.weight"]) for f in "AB"] for i in (0, 1)]
    assert_allclose(added, sum(0.5 * x @ a.T @ b.T for a, b in factors), atol=1e-5)
    before = lab.method.loss(batch).total.item()
    lab.begin()
    assert lab.method.loss(batch).total.item() == before


def test_moe_adapters_mix_the_top_experts_beside_the_feed_forward_module(lab):
    lab = lab("moe_adapters", experts=5, top_k=2, scale=0.3)
    batch, block = lab.learn(), lab.method.blocks[1]
    inputs, added = traffic(lab, *lab.backbone.feed_forward_layers()[1], batch)
    for x, got in zip(inputs, added, strict=True):
        logits = x[0] @ array(block.router)
        top, wanted = logits.argsort()[-2:], 0
        for gate, expert in zip(softmax(logits[top]), (block.experts[i] for i in top), strict=True):
            hidden = np.maximum(0, x @ array(expert.down.weight).T + array(expert.down.bias))
            wanted += gate * 0.3 * (hidden @ array(expert.up.weight).T + array(expert.up.bias))
        assert_allclose(got, wanted, atol=1e-5)
    assert abs(added).max() > 0.01


def test_moe_adapters_freeze_the_most_chosen_experts_and_route_with_noise(lab):
    lab = lab("moe_adapters", experts=5, top_k=2, freeze_top=2, dropout=0)
    lab.learn()
    lab.begin()
    for block, usage in zip(lab.method.blocks, lab.report["expert_usage"], strict=True):
        frozen = [not expert.up.weight.requires_grad for expert in block.experts]
        assert sum(usage) == 10 and sorted(np.compress(frozen, usage)) == sorted(usage)[-2:]
    assert lab.terms() == lab.terms()
    lab.model.train()
    assert lab.terms() != lab.terms()


def test_cl_moe_blends_each_tokens_gate_with_that_of_the_nearest_task(lab):
    lab = lab("cl_moe", experts=4, rank=8, alpha=24, beta=0.8)
    tasks = [lab.learn(), lab.learn()]
    embedded = [array(lab.backbone.embed_questions(batch.questions)) for batch in tasks]
    name, layer, routes = lab.backbone.adapter_layers()[4], lab.method.layers[4], []
    for batch, embeddings in zip(tasks, embedded, strict=True):
        routes.append(int(np.argmin([norm(embeddings[0] - other.mean(0)) for other in embedded])))
        x, added = traffic(lab, name, name, batch[[0]])
        gate = 0.8 * softmax(x @ array(layer.router.weight).T, -1) + 0.2 * array(lab.method.profiles[routes[-1], 4])
        wanted = sum(24 / 8 * gate[..., [i]] * (x @ array(layer.a[i]).T @ array(layer.b[i])) for i in range(4))
        assert_allclose(added, wanted, atol=1e-5)
        assert lab.answers[0].expert == routes[-1] and abs(added).max() > 0.01
    assert routes == [0, 1]


def test_cl_moe_profiles_a_task_by_its_mean_gate(lab):
    lab = lab("cl_moe")
    batch = lab.learn()
    name = lab.backbone.adapter_layers()[0]  # its input does not depend on any adapter
    x, _ = traffic(lab, name, name, batch)
    wanted = softmax(x @ array(lab.method.layers[0].router.weight).T, -1).mean((0, 1))
    assert_allclose(array(lab.method.profiles[0, 0]), wanted, atol=1e-6)


def test_cl_moe_merges_shared_own_and_unused_experts_differently(lab):
    lab = lab("cl_moe", experts=4, rank=8, gamma=0.7)
    layer = lab.method.layers[2]

    def profile(*gates):
        fixed = torch.tensor(gates).expand(len(lab.method.layers), 4)
        return patch.object(lab.method, "_mean_gates", lambda batch: [fixed] * len(batch))

    with profile(0.4, 0.3, 0.2, 0.1):  # the first task uses experts 0 and 1
        lab.learn()
    before = array(layer.a), array(layer.b)
    lab.begin()
    lab.move()
    after, router = (array(layer.a), array(layer.b)), array(layer.router.weight)
    with profile(0.1, 0.4, 0.3, 0.2):  # and the second 1 and 2
        lab.method.end_task(lab.task)
    keep = np.array([1, 0.7, 0.3, 1])[:, None, None]
    for now, old, new in zip((layer.a, layer.b), before, after, strict=True):
        assert_allclose(array(now), keep * old + (1 - keep) * new, atol=1e-6)
    assert (array(layer.router.weight) == router).all()
