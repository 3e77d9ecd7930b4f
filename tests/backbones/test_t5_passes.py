"""The lean passes give the outputs and gradients of the library's own T5."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from lavis_cl.backbones import t5_passes
from lavis_cl.stack import HAS_LAVIS

if HAS_LAVIS:
    from lavis.models.blip2_models.modeling_t5 import T5Config, T5ForConditionalGeneration
else:
    from transformers import T5Config, T5ForConditionalGeneration

WIDTH = 64


def t5(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "d_model": WIDTH, "d_kv": 16, "num_heads": 3, "d_ff": 24, "num_layers": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, **changes)).eval().requires_grad_(False)


def mask(lengths):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def both_passes(model, lengths):
    source_mask, target_mask = map(mask, zip(*lengths, strict=True))
    source = torch.randn(*source_mask.shape, WIDTH, requires_grad=True)
    inputs = torch.randint(11, target_mask.shape)

    def ours():
        states = t5_passes.encode(model.encoder, source, source_mask)
        return t5_passes.decode(model, inputs, target_mask, states, source_mask)

    def theirs():
        return model(inputs_embeds=source, attention_mask=source_mask, decoder_input_ids=inputs).logits

    for run in (ours, theirs):
        with FlopCounterMode(display=False) as counter:
            logits = run()[target_mask.bool()]
        yield logits, torch.autograd.grad(logits.sin().sum(), source)[0], counter.get_total_flops()


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from(["relu", "gated-gelu"]),
)
def test_logits_and_gradients_equal_the_library_s(lengths, tied, feed_forward):
    ours, theirs = both_passes(t5(tie_word_embeddings=tied, feed_forward_proj=feed_forward), lengths)
    torch.testing.assert_close(ours[:2], theirs[:2], atol=1e-3, rtol=1e-3)


def test_padding_and_the_sources_keys_and_values_cost_nothing():
    ours, theirs = both_passes(t5(), [(40, 2), (10, 2), (10, 2)])
    assert ours[2] < 0.45 * theirs[2]


@torch.no_grad()
def test_decoding_step_by_step_with_beams_gives_the_library_s_logits():
    model, source, source_mask = t5(), torch.randn(2, 5, WIDTH), mask([5, 3])
    decoder, ids, samples = t5_passes.Decoder(model, source, source_mask, 4), torch.zeros(2, 1).long(), torch.arange(2)
    for rows in ([0, 0, 0, 1, 1, 1], [2, 0, 0, 5, 3, 4], [1, 1, 2, 3, 5, 5], [0, 1, 2, 3, 4, 5]):
        wanted = model(encoder_outputs=(source[samples],), attention_mask=source_mask[samples], decoder_input_ids=ids)
        torch.testing.assert_close(decoder.next_logits(ids), wanted.logits[:, -1], atol=1e-4, rtol=1e-4)
        decoder.select(torch.tensor(rows))
        ids, samples = torch.cat([ids[rows], torch.randint(11, (6, 1))], dim=1), samples[rows]
