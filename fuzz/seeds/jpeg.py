"""Small JPEGs of every kind that is read, made by libjpeg-turbo and Pillow."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageCms

folder = Path(sys.argv[1])
codecs = subprocess.check_output([Path(__file__).resolve().parents[2] / ".ci/htj2k", "codecs"], text=True).strip()
pixels = random.Random(0).randbytes(35 * 21 * 3)
processes = ["-optimize", "-progressive", "-arithmetic", "-arithmetic -progressive", "-precision 12", "-restart 1B"]
colors = ["-grayscale", "-rgb", "-sample 2x2", "-sample 2x1", "-sample 1x2", "-sample 4x1,2x1,1x2"]
for number, flags in enumerate(itertools.product(processes, colors)):
    line = [f"{codecs}/bin/cjpeg", "-quality", "30", *" ".join(flags).split()]
    jpeg = subprocess.check_output(line, input=b"P6 35 21 255\n" + pixels)
    (folder / str(number)).write_bytes(jpeg + bytes([number * 7]))

exif = Image.Exif()
exif.update({274: 6, 282: 300.0, 283: 300.0, 296: 2})
profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
for mode in ("RGB", "CMYK"):
    picture = Image.frombytes("RGB", (19, 11), pixels).convert(mode)
    with (folder / mode).open("wb") as file:
        picture.save(file, "JPEG", exif=exif, icc_profile=profile, xmp=b"<x/>", optimize=True)
        file.write(b"\x50")
