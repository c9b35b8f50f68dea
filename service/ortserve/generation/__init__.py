"""An encoder-decoder as an engine: the decoder's loop, its cache, and the choice of each token."""
