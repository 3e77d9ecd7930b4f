model:
  arch: hf_vlm_cl
  model_type: qwen3_vl_2b

  pretrained: Qwen/Qwen3-VL-2B-Instruct
  note: Qwen-VL's training data is not public, and it may have seen these questions.
  image_processor: {max_pixels: 589824} # at most 576 tokens of 32 by 32 pixels
  gradient_checkpointing: true
