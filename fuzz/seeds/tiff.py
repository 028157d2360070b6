"""Small slides of every layout that is read, made by tifffile."""

import io
import itertools
import sys
from pathlib import Path

import numpy as np
import tifffile

APERIO = "Aperio Image Library v12\r\n36x20|AppMag = 40|MPP = 0.25|Date = 12/29/09|Time = 09:59:15|User = x"


def picture(width: int, height: int, grey: bool = False) -> np.ndarray:
    samples = (np.arange(width * height * 3) % 251).astype(np.uint8).reshape(height, width, 3)
    return samples[..., 0] if grey else samples


layouts = [{"tile": (16, 32)}, {"rowsperstrip": 16}, {"tile": (32, 48), "subifds": 1}]
for number, (layout, big, grey) in enumerate(itertools.product(layouts, (False, True), (False, True))):
    file, jpeg = io.BytesIO(), {"compression": "jpeg", "compressionargs": {"optimize": True}, "metadata": None}
    facts = {"resolution": (4e4, 4e4), "resolutionunit": 3, "datetime": "2020:01:02 03:04:05", "iccprofile": bytes(132)}
    with tifffile.TiffWriter(file, bigtiff=big, byteorder=">" if big else "<") as writer:
        writer.write(picture(36, 20, grey), description=None if grey else APERIO, **layout, **facts, **jpeg)
        writer.write(picture(18, 10, grey), subfiletype=1, tile=(16, 32), **jpeg)
        writer.write(picture(5, 4), description="Aperio\nlabel", compression="lzw", predictor=True, metadata=None)
        writer.write(picture(9, 20), description="Aperio\nmacro", rowsperstrip=16, **jpeg)
        writer.write(picture(4, 2), description="Aperio\nthumbnail", metadata=None)
    for options in range(6):
        Path(sys.argv[1], f"{number}-{options}").write_bytes(file.getvalue() + bytes([options]))
