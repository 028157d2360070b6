"""Small whole-slide instances of every encapsulation that is read, made by pydicom."""

import io
import sys
from pathlib import Path

from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, encapsulate_extended


def jpeg(shade: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (16, 8), (shade, 90, 200)).save(file, "JPEG", optimize=True)
    return file.getvalue()


def item(**attributes: object) -> Dataset:
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def instance(kind: str) -> Dataset:
    frames = [jpeg(0), jpeg(255)]
    samples = {"SamplesPerPixel": 3, "PhotometricInterpretation": "YBR_FULL_422", "Rows": 8, "Columns": 16}
    measures = [item(PixelSpacing=[0.00025, 0.00025])]
    frame_type = [item(FrameType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"])]
    dataset = item(
        **samples,
        ImageType=["ORIGINAL", "PRIMARY", "LABEL" if kind == "plain" else "VOLUME", "NONE"],
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID="2.25.1",
        SeriesInstanceUID="2.25.2",
        ImageComments="Aperio\n|User = x",
        DimensionOrganizationType="TILED_FULL",
        NumberOfFrames=2,
        BitsAllocated=8,
        BitsStored=8,
        LossyImageCompressionRatio=10,
        LossyImageCompressionMethod="ISO_10918_1",
        TotalPixelMatrixColumns=27,
        TotalPixelMatrixRows=7,
        OpticalPathSequence=[item(ICCProfile=bytes(8), ObjectiveLensPower=20)],
        SharedFunctionalGroupsSequence=[
            item(PixelMeasuresSequence=measures, WholeSlideMicroscopyImageFrameTypeSequence=frame_type)
        ],
    )
    dataset["OpticalPathSequence"].is_undefined_length = True
    dataset.OpticalPathSequence[0].is_undefined_length_sequence_item = True
    dataset.private_block(0x7FE1, "AFTER", create=True).add_new(1, "FD", 1.5)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if kind == "plain" else uid.JPEGBaseline8Bit
    pixels = bytes(64) if kind == "plain" else encapsulate(frames, 2, has_bot=kind == "basic")
    if kind == "extended":
        pixels, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = encapsulate_extended(frames)
    if kind == "icon":
        dataset.IconImageSequence = [item(**samples)]
        dataset.IconImageSequence[0].add_new("PixelData", "OB", encapsulate(frames[:1]))
        dataset.IconImageSequence[0]["PixelData"].is_undefined_length = True
    dataset.add_new("PixelData", "OB", pixels)
    return dataset


for kind in ("basic", "extended", "icon", "plain"):
    file = io.BytesIO()
    instance(kind).save_as(file, enforce_file_format=True)
    for options in range(6):
        Path(sys.argv[1], f"{kind}-{options}").write_bytes(file.getvalue() + bytes([options]))
