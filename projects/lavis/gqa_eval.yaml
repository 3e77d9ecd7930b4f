# LAVIS's own `gqa` task and data set, on GQA's balanced test-dev questions.
# The model and its image processor are the checkpoint's.
model:
  checkpoint: null

datasets:
  gqa:
    type: balanced_testdev

run:
  task: gqa
  evaluate: true
  test_splits: [val]
  inference_method: generate
  num_beams: ${model.decoding.num_beams}
  max_len: ${model.decoding.max_new_tokens}
  batch_size_eval: 32
  output_dir: output/lavis
