# LLaVA-1.5-7B before its instruction tuning, from which CL-MoE and CoIN start. It has seen captions, and no VQA answer.
model:
  arch: hf_vlm_cl
  model_type: llava_1.5_7b_untuned

  pretrained: lmsys/vicuna-7b-v1.5
  vision_model: openai/clip-vit-large-patch14-336
  projector: https://huggingface.co/liuhaotian/llava-v1.5-mlp2x-336px-pretrain-vicuna-7b-v1.5/resolve/main/mm_projector.bin
  chat_template: vicuna_v1
  pad_to_square: true
  gradient_checkpointing: true
