model:
  arch: hf_vlm_cl
  model_type: qwen2.5_vl_3b

  pretrained: Qwen/Qwen2.5-VL-3B-Instruct
  note: Qwen-VL's training data is not public, and it may have seen these questions.
  image_processor: {max_pixels: 451584} # at most 576 tokens of 28 by 28 pixels
  gradient_checkpointing: true
