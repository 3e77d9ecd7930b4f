datasets:
  uco_gqa:
    data_type: images
