datasets:
  scenes:
    data_type: images
