# For each method, backbone and benchmark: its name in papers, which the report uses, and a line for `lavis-cl list`.
methods:
  dual_moe: [Dual-MoE, A pair of experts for each task; one answers and one writes questions]
  dual_moe_plus: [Dual-MoE+, dual_moe with a router that cannot forget]
  open_moe: [Open-MoE, An expert for each task; its router sees the image and can leave a question to the bare model]
  vanilla: [Fine-tuning, One adapter learns each task in turn; nothing guards the earlier ones]
  joint: [Joint, One adapter learns all tasks at once]
  ewc: [EWC, Holds the weights that mattered to earlier tasks]
  mas: [MAS, Holds the weights that moved the output most]
  lwf: [LwF, Distils the previous model on the new task's questions]
  er: [ER, Replays stored samples]
  a_gem: [A-GEM, Turns the gradient away from raising the loss on stored samples]
  der: [DER, Replays stored samples with their old logits]
  derpp: [DER++, der with the samples' answers too]
  cls_er: [CLS-ER, Replay with a fast and a slow average of the weights]
  vs: [VS, Replay that keeps features close to the old ones]
  vqacl: [VQACL, Replay with prototypes of questions and objects]
  gab: [GaB, Replays questions and answers that it generates]
  zaf: [ZAF, Keeps its answers on unlabelled outside data stable]
  madq: [MaDQ, Asks old questions of new images and learns to match the two]
  madq_star: [MaDQ*, madq without the matching]
  layered_lora: [Layered-LoRA, Sums an adapter for each task]
  moe_adapters: [MoE-Adapters, Bottleneck experts with one shared router]
  cl_moe: [CL-MoE, Shared LoRA experts that are merged after each task]
  o_lora: [O-LoRA, Sums adapters that are kept orthogonal]
  moe_lora: [MoELoRA, Shared LoRA experts that a gate mixes for each token]
  hide: [HiDe-LLaVA, Routes in the last block and merges the adapters in the others]
  disco: [DISCO, Weights each task's adapter by the question's text]
  reg_lora: [RegLoRA, Keeps new adapters away from the entries that old ones changed most]

backbones:  # the third entry is the stack that it needs
  blip2_t5_cl: [BLIP-2 (T5), BLIP-2 with Flan-T5, both]
  blip2_opt_cl: [BLIP-2 (OPT), BLIP-2 with OPT, both]
  blip_vqa_cl: [BLIP, BLIP with its answer decoder, LAVIS]
  vl_t5_cl: [VL-T5, T5 on a detector's region features, both]
  hf_vlm_cl: [A Hugging Face model, "LLaVA, Qwen-VL, SmolVLM and others of transformers", current]

model_types:  # where they say more than their backbone's name
  blip2_t5_cl/tiny: Tiny BLIP-2
  blip2_t5_cl/pretrain_flant5xl: BLIP-2 (Flan-T5-XL)
  blip2_t5_cl/hf_flant5xl: BLIP-2 (Flan-T5-XL)
  blip2_t5_cl/random_flant5xl: BLIP-2 (random weights)
  blip_vqa_cl/vqav2: BLIP (tuned on VQA v2)
  vl_t5_cl/tiny: Tiny VL-T5
  hf_vlm_cl/smolvlm_256m: SmolVLM-256M
  hf_vlm_cl/smolvlm_500m: SmolVLM-500M
  hf_vlm_cl/llava_1.5_7b: LLaVA-1.5-7B
  hf_vlm_cl/llava_1.5_7b_untuned: LLaVA-7B (untuned)
  hf_vlm_cl/qwen2.5_vl_3b: Qwen2.5-VL-3B
  hf_vlm_cl/qwen3_vl_2b: Qwen3-VL-2B

benchmarks:
  custom: [custom tasks, Your own files or Hugging Face data sets]
  scenes: [synthetic scenes, Five tasks about rendered shapes; it needs no download]
  vqacl: [VQACL, VQA v2 in ten tasks by question type]
  uco_vqa: [UCo-VQA (VQA), VQA v2 in eight tasks that can share no answer]
  uco_gqa: [UCo-VQA (GQA), GQA in seven tasks that can share no answer]
  coin: [CoIN, Eight data sets as instructions]
  ucit: [UCIT, Six tasks that LLaVA has not seen; two are captions]
  mllm_dcl: [MLLM-DCL, Five specialist domains]

# What "Re-evaluating Continual VQA" calls its data with each kind of answers, and its splits.
uco_names:
  uco_vqa: {original: VQA v2, disjoint: VQA v3}
  uco_gqa: {original: GQA, disjoint: GQA v2}
uco_splits: {standard: SS, shifted: PS}

scorers:  # when an answer is right. An official scorer keeps its defects, since published figures rest on them.
  vqa: >-
    Soft accuracy, as in LAVIS and VQACL. Only the answer is fully normalised, so it suits VQA v2's tidy references: nothing
    can match ten votes for `two`.
  vqa_official: Soft accuracy, as in VQA's evaluator. Both sides are normalised, but only where the references disagree.
  vqa_normalized: Soft accuracy, with both sides always normalised.
  gqa: It equals a reference, once both are normalised.
  gqa_official: It equals a reference exactly, as in GQA's evaluator.
  text: It equals a reference, apart from case, spacing and a final full stop.
  choice: >-
    It names the right option, by its letter or its text. A lone letter on the first line counts, or else the last
    option that follows words such as `the answer is`.
  box: Its four numbers are a box whose intersection over union with the reference's is above 0.5.
  whole_words: It contains a reference as whole words, so `know` does not contain `no`.
  relaxed: It is a number within 5% of the reference, or else equals it apart from case, as in ChartQA.
  anls: DocVQA's score, which is 1 less the edit distance over the longer length. Below 0.5, it counts as 0.
  captions: >-
    UCIT's mean of BLEU-1 to 4, METEOR, ROUGE-L and CIDEr over a whole test, which can exceed 100. Its intervals are
    approximate. It needs Java and the extra `captions`.
  exact: It equals the reference, apart from case.
  coin_gqa: In lower case and without its final full stops, it equals the reference.
  coin_textvqa: Soft accuracy. Its defect is that `5` is right for `-5`, and an empty answer for `a`.
  coin_scienceqa: Its letter is the reference. Its defect is that `It is a dog` means A.
  coin_imagenet: >-
    It contains the reference, or the reverse. Its defects are that case counts, and that an empty answer is right.
  coin_ocrvqa: It equals the reference, apart from case. Its defect is that `Unanswerable` is always wrong.
  coin_grounding: As `box`. Its defect is that the last digit is dropped, so a small box can miss itself.
  dcl_rs_ad: It contains the reference. Its defect is that `no` is found in `I do not know`.
  dcl_med: It contains the reference. Its defect is that `0` is found in `10`.
  dcl_fin: Without its spaces and full stops, it equals the reference. Its defect is that nothing can match `1.5`.
  dcl_sci: >-
    It equals a choice or contains the reference, and a list of states earns the share that it names. Its defects are
    that the list's order counts, and that naming every state is never wrong.
  dcl_sci_corrected: >-
    A choice is scored as by `text`, a list of states by its intersection over union, and anything else as by
    `whole_words`.
