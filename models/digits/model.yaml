source: model.py:build
weights: model.safetensors
inputs:
  x: {dtype: float32, shape: [64]}   # an 8x8 image, row by row, with values from 0 to 16
