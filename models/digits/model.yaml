source: model.py:build
weights: model.safetensors
inputs:
  x: {dtype: float32, shape: [64]}   # an 8x8 image, row by row, with values from 0 to 16
example: |                           # a 7, for the console and /docs
  [0, 0, 12, 16, 16, 16, 14, 0,
   0, 0,  4,  6,  6, 14, 10, 0,
   0, 0,  0,  0,  2, 16,  3, 0,
   0, 0,  6, 12, 14, 16, 10, 0,
   0, 0,  4,  8, 16,  8,  4, 0,
   0, 0,  0,  8, 12,  0,  0, 0,
   0, 0,  2, 16,  4,  0,  0, 0,
   0, 0,  8, 12,  0,  0,  0, 0]
