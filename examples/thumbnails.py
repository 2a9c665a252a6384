#!/usr/bin/env python3
"""Shrinks one image. The inputs go to the agents that run the tasks, and the outputs come back:

    bagflow run --input {} --output 'small/{/}' ./thumbnails.py {} 'small/{/}' ::: photos/*.png

The script is shipped too. Each machine's python3 needs Pillow.
"""

import sys

from PIL import Image, ImageFilter

source, target = sys.argv[1:]
with Image.open(source) as image:
    image.thumbnail((256, 256))
    image.filter(ImageFilter.SHARPEN).save(target)
