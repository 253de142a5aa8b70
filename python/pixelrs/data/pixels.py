"""One picture: from a file's bytes to upright, opaque, 8-bit pixels of the wanted size."""

import functools
import io
import warnings
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .form import Form
from .record import Array

MAX_FILE_PIXELS = 150_000_000
# Formats that Pillow may lack are listed too, so that such files are reported and not passed over.
SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"}
    | {".tga", ".jp2", ".avif", ".heic", ".heif", ".jxl"}
)

Box: TypeAlias = tuple[float, float, float, float]  # left, top, width, height


@functools.cache
def _formats() -> list[str]:
    # Not every format: Pillow hands EPS, which is a program, to Ghostscript.
    return sorted({name for suffix, name in Image.registered_extensions().items() if suffix in SUFFIXES})


def open_picture(content: bytes) -> Image.Image:
    """Reads the header only."""
    try:
        image = Image.open(io.BytesIO(content), formats=_formats())
    except UnidentifiedImageError:
        raise ValueError("not a picture that Pillow reads; convert it to PNG or JPEG") from None
    if image.width * image.height > MAX_FILE_PIXELS:
        raise ValueError(f"{image.height}x{image.width} is over the limit of {MAX_FILE_PIXELS:,} pixels; shrink it")
    return image


def is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and (Image.getmodebase(image.mode) == "L" or _png_layout(image) == "LA;16B")


def decode(content: bytes, form: Form, box: Box | None) -> Array:
    image = open_picture(content)
    if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO: a camera's JPEG with a preview
        warnings.warn("some files hold several frames or pages; only the first of each is used", stacklevel=1)
    if form.size and box is None:
        # JPEG decodes much faster at a reduced scale. A threefold margin keeps the resize's quality.
        image.draft(None, (3 * max(form.size), 3 * max(form.size)))
    return to_pixels(image, form, box)


def to_pixels(image: Image.Image, form: Form, box: Box | None = None) -> Array:
    """`[H,W,C]` uint8."""
    channels = form.channels or (1 if is_grey(image) else 3)
    image, mode = _opaque(_eight_bit(image)), "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if box:
        image = _around(image, box)
    if form.size:
        image = fit(image, form.size)
    return np.asarray(image).reshape(image.height, image.width, channels)


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scales to cover `size` and keeps the centre. The crop is in whole pixels, so a crop alone does not blur."""
    height, width = size
    scale = min(image.height / height, image.width / width)
    kept_height, kept_width = max(1, round(height * scale)), max(1, round(width * scale))
    top, left = (image.height - kept_height) // 2, (image.width - kept_width) // 2
    return image.resize((width, height), Image.Resampling.BICUBIC, (left, top, left + kept_width, top + kept_height))


def _png_layout(image: Image.Image) -> str:
    """How a PNG stores its samples, such as "L;4". Pillow forgets this once the pixels are loaded."""
    tiles = getattr(image, "tile", None)
    return str(tiles[0][3]) if image.format == "PNG" and tiles else ""


def _eight_bit(source: Image.Image) -> Image.Image:
    """An upright copy with 8-bit samples."""
    layout = _png_layout(source)
    image = ImageOps.exif_transpose(source)
    key = image.info.get("transparency")
    if image.mode.startswith("I;16") or (image.mode == "I" and source.format in ("PNG", "PPM")):
        samples = np.asarray(image)  # Pillow's own conversion would clip at 255
        grey = (samples >> 8).astype(np.uint8)
        if key is not None:
            grey[samples == key] = 255
        return Image.fromarray(grey)
    if image.mode in ("I", "F"):
        raise ValueError("32-bit samples have no fixed range; save the picture with 8 or 16 bits")
    # Pillow scales samples to 8 bits but leaves the transparent colour at the file's depth.
    if key is not None and layout in ("L;2", "L;4"):
        image.info["transparency"] = key * 255 // (2 ** int(layout[-1]) - 1)
    elif key is not None and layout == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
    return image


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _around(image: Image.Image, box: Box) -> Image.Image:
    """StackGAN's crop: a square 1.5 times the box's longer side, clipped to the picture."""
    left, top, width, height = (int(value) for value in box)
    reach = int(0.75 * max(width, height))
    x, y = left + width // 2, top + height // 2
    edges = max(0, x - reach), max(0, y - reach), min(image.width, x + reach), min(image.height, y + reach)
    if edges[0] >= edges[2] or edges[1] >= edges[3]:
        raise ValueError(f"its bounding box {box} holds none of the picture")
    return image.crop(edges)
