"""Turn any PIL image into what a viewer shows of it: upright, in sRGB, on white."""

import io
import struct
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps


def upright(image: Image.Image) -> Image.Image:
    """Turn by the orientation tag alone. Pillow would rewrite all tags, and fail on an odd one."""
    image.load()
    picture = to_rgb(image)
    picture.info = {}
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # no viewer would turn it
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
        picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # a broken profile is no reason to lose the picture
            srgb = ImageCms.createProfile("sRGB")
            managed = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
            image = managed or image
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey levels down. Pillow's `convert` would clip nearly all of them to white."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((top for top in ranges if levels.max() <= top), levels.max())
    grey = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(np.uint8(255) * (levels != image.info["transparency"])))
    return grey


def mask_levels(mask: Image.Image) -> Image.Image:
    """Return a mask in grey levels. Tools disagree on what transparency means, so it is refused."""
    if mask.has_transparency_data and np.asarray(mask.convert("RGBA"))[..., 3].min() < 255:
        raise ValueError(
            "This mask has transparent parts, which could mean either. Save it in white where the "
            "picture should change, and black elsewhere."
        )
    return upright(mask).convert("L")
