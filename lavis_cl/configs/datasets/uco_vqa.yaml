datasets:
  uco_vqa:
    data_type: images
