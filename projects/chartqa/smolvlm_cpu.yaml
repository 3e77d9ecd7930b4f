# Scores the bare SmolVLM-256M on ChartQA, to compare with its authors' figure. Run it with `evaluate --bare`.
# benchmarks/README.md has the command, which adds the prompt that the authors used.
model:
  arch: hf_vlm_cl
  model_type: smolvlm_256m
  instruction: Answer the question using a single word or phrase.
  image_processor: {do_image_splitting: true} # the processor's own default: up to 17 tiles
  decoding: {num_beams: 1, max_new_tokens: 64}

datasets:
  custom:
    root: ???
    scorer: relaxed

run:
  output_dir: output/chartqa/smolvlm_cpu
  cpu_fallback: true
  precision: fp32
  batch_size_eval: 4
