# The experiment of "Learning to Compose": BLIP-2 with Flan-T5-XL on VQACL's ten tasks.
# Lines marked "ours" settle what the paper leaves open.
model:
  arch: blip2_t5_cl
  model_type: pretrain_flant5xl
  question_cleaning: lavis
  image_size: 224
  prompt: "Question: {question} Short answer:"
  decoding: {num_beams: 5, length_penalty: -1.0}
  lora: {rank: 64, scale: 0.1, dropout: 0.1}
  method:
    name: dual_moe
    fusion: true
    fusion_percentile: 90
    question_decoding: {num_beams: 5, length_penalty: -1.0}
    router_steps: 3000  # ours

datasets:
  vqacl:
    root: ???
    image_filter: true
    coco_gqa_files: auto  # Figure 4's test, if root has val_all_questions.json and image_data.json

run:
  output_dir: output/vqacl/blip2_flant5xl
  score_experts: true  # for Table 1's Upper Bound, and Table 2
  init_lr: 1.0e-5
  weight_decay: 0.05
  beta2: 0.999
  warmup_steps: 1000
  max_warmup_fraction: 0.5  # ours: the smallest task has about 200 steps
  lr_sched: linear_warmup_cosine_lr  # ours, as LAVIS trains BLIP-2
  max_epoch: 3  # ours, as VQACL
  global_batch_size: 80  # ours, as VQACL
  batch_size_train: 10  # the most that one GPU takes at a time; gradients are accumulated up to the 80
  batch_size_eval: 16
  num_workers: 4
