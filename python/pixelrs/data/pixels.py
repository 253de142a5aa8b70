"""One picture: from a file's bytes to upright, opaque pixels of the wanted size."""

import functools
import io
import struct
import warnings
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from . import sixteen_bit
from .form import Form
from .record import Array

MAX_FILE_PIXELS = 150_000_000
# Formats that Pillow may lack are listed too, so that such files are reported and not passed over.
SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"}
    | {".tga", ".jp2", ".avif", ".heic", ".heif", ".jxl"}
)
SUFFIX_PATTERN = rf"\.(?:{'|'.join(sorted(suffix[1:] for suffix in SUFFIXES))})"
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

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
    if sixteen_bit.is_16_bit(image) and (form.keeps_16_bit or (form.depth or 16) < 16):
        samples = samples_of(content)
        if form.keeps_16_bit:
            return to_wide_pixels(samples, form, box)
        reduced = sixteen_bit.to_bytes(samples, form.depth or 16)
        image = Image.fromarray(reduced[..., 0] if reduced.shape[2] == 1 else reduced)
    elif form.size and box is None:
        # JPEG decodes much faster at a reduced scale. A threefold margin keeps the resize's quality.
        image.draft(None, (3 * max(form.size), 3 * max(form.size)))
    return to_pixels(image, form, box)


def samples_of(content: bytes) -> Array:
    """A 16-bit file's values: `[H,W,C]` uint16, upright and opaque."""
    image = open_picture(content)
    if sixteen_bit.is_grey(image):
        return sixteen_bit.grey_samples(upright(image))
    low_bytes = sixteen_bit.with_bytes_swapped(open_picture(content))
    return sixteen_bit.colour_samples(upright(image), upright(low_bytes))


def to_wide_pixels(samples: Array, form: Form, box: Box | None = None) -> Array:
    """`[H,W,C]` uint16."""
    planes = samples.astype(np.float32)
    if form.channels == 1 and samples.shape[2] == 3:
        planes = planes @ np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow weighs them
    images = [Image.fromarray(plane) for plane in np.moveaxis(planes, 2, 0)]
    images = [_around(image, box) if box else image for image in images]
    planes = np.dstack([np.asarray(fit(image, form.size) if form.size else image) for image in images])
    pixels: Array = np.rint(planes).clip(0, samples.max()).astype(np.uint16)  # bicubic overshoot must not add levels
    return pixels.repeat(3, axis=2) if form.channels == 3 and pixels.shape[2] == 1 else pixels


def upright(image: Image.Image) -> Image.Image:
    """Reads the one tag. Pillow's `exif_transpose` rewrites them all, and fails on any that is mistyped."""
    image.load()  # which turns a TIFF, and drops its tag
    with suppress(SyntaxError, struct.error):  # no EXIF block after all
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _UPRIGHT:
            return image.transpose(_UPRIGHT[orientation])
    return image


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
    """Upright, with 8-bit samples."""
    layout = _png_layout(source)
    image = upright(source)
    key = image.info.get("transparency")
    if sixteen_bit.is_grey(source):  # Pillow's own conversion would clip at 255
        return Image.fromarray(sixteen_bit.to_bytes(sixteen_bit.grey_samples(image), 16)[..., 0])
    if image.mode in ("I", "F"):
        raise ValueError("32-bit samples have no fixed range; save the picture with 8 or 16 bits")
    # Pillow scales samples to 8 bits, but some of its releases leave the transparent colour at the file's depth.
    if key is not None and layout in ("L;2", "L;4") and key < 2 ** int(layout[-1]):
        image = image.copy()
        image.info["transparency"] = key * 255 // (2 ** int(layout[-1]) - 1)
    elif key is not None and layout == "RGB;16B":
        image = image.copy()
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
