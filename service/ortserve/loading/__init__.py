"""From a config to a version that can answer. Nothing here knows which other models there are."""
