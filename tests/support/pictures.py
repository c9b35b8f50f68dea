"""Seeded pictures, their files, and the scores that a classifier gives them."""

import io

import numpy as np
from PIL import Image


def picture(size=(90, 61), seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def scores(prediction):
    return {each["label"]: each["score"] for each in prediction}


PHOTOS = [saved(Image.fromarray(each)) for each in np.random.default_rng(0).integers(0, 256, (6, 40, 50, 3), np.uint8)]
