# Any model: name it with model.pretrained.
model:
  arch: hf_vlm_cl
  model_type: default
