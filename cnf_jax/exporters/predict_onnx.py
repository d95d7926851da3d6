"""Runs a model from `cnf-jax export` on image files, with the preprocessing of `cnf-jax predict`.

    pip install onnxruntime pillow
    python predict_onnx.py model.onnx cat.jpg dog.jpg

A classifier prints the path, the predicted class and the probabilities, and a regression model the path and the values.
A multi-label model prints the classes that reach their thresholds, joined by semicolons, in place of the one class.
A detector prints a line per box: the path, the class, the score, x_min, y_min, x_max and y_max.
The predicted mask of cat.jpg is written to predictions/cat_mask.png.
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

LUMA_WEIGHTS = [0.299, 0.587, 0.114]
BITS_PER_SAMPLE_TAG, PHOTOMETRIC_TAG, NODATA_TAG = 258, 262, 42113  # TIFF tags


def load_image(path: str, metadata: dict[str, Any]) -> np.ndarray:
    """Returns [height, width, channels] in the model's value range and channels, and at its input size if fixed."""
    resizing, normalization = metadata["resizing"], metadata["normalization"]
    x, white_level = decode_image(path, resizing)
    x = rescale_values(path, x, white_level, resizing, np.dtype(normalization["raw_dtype"]))
    if x.shape[-1] != normalization["raw_shape"][-1]:
        x = x.repeat(3, -1) if x.shape[-1] == 1 else round_to_dtype(x @ LUMA_WEIGHTS, x.dtype)[..., None]
    x = x.swapaxes(0, 1) if resizing.get("transpose") else x
    if resizing.get("normalize_digits"):
        return normalize_digit(x)
    return resize_with_padding(x, resizing["size"], resizing["max_stretch"] or np.inf) if resizing["size"] else x


def open_image(path: str, size: list[int] | None = None) -> tuple[Image.Image, Any]:
    """Returns the image with its EXIF orientation applied, and the closed file, which has the format and the tags."""
    with Image.open(path) as file:
        if file.format == "TIFF" and (file.n_frames > 1 or NODATA_TAG in file.tag_v2):  # type: ignore[attr-defined]
            raise OSError(f"{path} has several pages or a no-data value, which this script does not support.")
        if size:
            file.draft(None, (2 * max(size),) * 2)  # a large JPEG is decoded at 1/2, 1/4 or 1/8 of its size
        if profile := getattr(file, "text", {}).get("Raw profile type APP1"):
            file.info.setdefault("Raw profile type exif", profile)
        return ImageOps.exif_transpose(file), file


def decode_image(path: str, resizing: dict[str, Any]) -> tuple[np.ndarray, int | None]:
    """Returns [height, width, 1 or 3] in uint8, uint16 or float32, and the white level if the file has 12 bits."""
    image, file = open_image(path, resizing["size"])
    tags = getattr(file, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode == "I" and file.format in ("PNG", "PPM")):
        x = np.asarray(image, np.uint16)[..., None]
        return ~x if tags.get(PHOTOMETRIC_TAG) == 0 else x, 4095 if tags.get(BITS_PER_SAMPLE_TAG) == (12,) else None
    if image.mode == "I" or (image.mode == "F" and tags.get(PHOTOMETRIC_TAG) == 0):
        raise OSError(f"{path} has signed, 32-bit or inverted float values, which this script does not support.")
    is_gray = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        x = np.asarray(image.convert("LA" if is_gray else "RGBA"))
        return remove_alpha(x, resizing.get("keep_background", False)), None
    return np.atleast_3d(np.asarray(image if image.mode == "F" else image.convert("L" if is_gray else "RGB"))), None


def remove_alpha(x: np.ndarray, keep_background: bool) -> np.ndarray:
    """Composites a drawing on white, or on black if its foreground is light. A photograph keeps its stored colors."""
    colors, alpha = x[..., :-1], x[..., -1:]
    if not np.ptp(alpha):
        return colors
    if (colors == colors[0, 0]).all():
        return ~alpha if colors.max() < 128 else alpha
    if alpha.min() > 0:
        return colors
    opaque, transparent = colors[alpha[..., 0] > alpha.max() / 2], colors[alpha[..., 0] == 0]
    opaque, transparent = (pixels[:: 1 + len(pixels) // 2**16] / 255 for pixels in (opaque, transparent))
    invisible_fraction = (np.abs(opaque - np.median(transparent, 0)).max(-1) <= 1 / 32).mean()
    is_photograph = np.ptp(opaque, axis=0).max() > 0.25 and len(np.unique(opaque, axis=0)) > 16
    if invisible_fraction < 0.1 and (keep_background or is_photograph):
        return colors
    is_dark = (opaque @ LUMA_WEIGHTS if opaque.shape[-1] == 3 else opaque).mean() < 0.75
    opacity = alpha / np.float32(255)
    return round_to_dtype(colors * opacity + (1 - opacity) * (255 if is_dark else 0), np.uint8)


def rescale_values(
    path: str, x: np.ndarray, file_white_level: int | None, resizing: dict[str, Any], dtype: np.dtype
) -> np.ndarray:
    """Maps the file's white level to the model's if both are known. Raises OSError if the value ranges differ."""
    white_level, limits = resizing["white"], resizing.get("value_range")
    is_valid = np.isfinite(x).all()
    if x.dtype == dtype == np.uint16:  # only a 12-bit file for a 16-bit model is rescaled
        x = x * (white_level / file_white_level) if file_white_level and limits and limits["maximum"] > 16383 else x
    elif white_level and x.dtype.kind == "u":
        x = x * (white_level / (file_white_level or infer_white_level(path, x)))
    elif white_level and dtype.kind == "u" and 0 < x.max() <= 1 and x.min() >= 0:
        x = x * white_level
    elif x.dtype == np.uint8 and limits and x.any():
        is_valid = limits["minimum"] >= 0 and limits["maximum"] <= 255
    elif dtype.kind != "f":
        is_valid = is_valid and np.array_equal(x.astype(dtype), x)
    if is_valid and limits:
        is_too_large = np.sqrt(np.square(x, dtype=float).mean()) > 4 * max(-limits["minimum"], limits["maximum"]) > 0
        is_too_small = dtype.kind == "f" and limits["min_peak"] >= 8 and 0 < x.max() <= 1 and x.min() >= 0
        is_valid = not (is_too_large or is_too_small)
    if not is_valid:
        raise OSError(f"{path} has values from {x.min():.4g} to {x.max():.4g}. Scale them to the training data range.")
    return round_to_dtype(x, dtype)


def infer_white_level(path: str, x: np.ndarray) -> int:
    """Infers the white level from the maximum of `x`, because a 16-bit file may use only 8 to 14 bits."""
    peak = int(x.max())
    if x.dtype == np.uint8 or (peak > 4095 and peak != 16383) or not (x % 257).any():
        return np.iinfo(x.dtype).max
    white_level = next(2**bits - 1 for bits in (8, 10, 12, 14) if peak < 2**bits)
    if peak < 0.75 * white_level:
        raise OSError(f"{path} is nearly black or uses fewer than 16 bits. Save it at the training data's bit depth.")
    return white_level


def normalize_digit(x: np.ndarray) -> np.ndarray:
    """Converts `x` to MNIST's format: white on black, fitted to 20×20 pixels and centered by mass in 28×28."""
    background = np.median(np.concatenate([x[0], x[-1], x[:, 0], x[:, -1]]))
    if background == 0 and x.shape[:2] == (28, 28):
        return x
    contrast = x.astype(np.float32) - np.float32(background)
    foreground = (contrast / (max(contrast.min(), contrast.max(), key=abs) or 1) - 0.25).clip(0) / 0.75
    rows, columns = np.nonzero(foreground[..., 0])
    if not len(rows):
        return np.zeros((28, 28, 1), np.uint8)
    cropped = foreground[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    padded = np.pad(resize_with_padding(cropped, [20, 20], 1), [(4, 4), (4, 4), (0, 0)])
    center = np.tensordot(np.indices((28, 28)), padded[..., 0]) / padded.sum()
    shift = np.rint(14 - center).clip(-4, 4).astype(int)
    return round_to_dtype(np.roll(padded, shift, (0, 1)) * (255 / padded.max()), np.uint8)


def resize_with_padding(x: np.ndarray, size: list[int], max_stretch: float) -> np.ndarray:
    """Resizes `x` with a change of aspect ratio of at most `max_stretch`, and pads it with zeros to `size`."""
    scales = np.divide(size, x.shape[:2])
    height, width = np.rint(np.minimum(scales, max_stretch * scales.min()) * x.shape[:2]).clip(1).astype(int).tolist()
    planes = [Image.fromarray(plane) for plane in np.moveaxis(x.astype(np.float32), -1, 0)]
    for new_size, is_smaller in (((x.shape[1], height), height < x.shape[0]), ((width, height), width < x.shape[1])):
        resampling = Image.Resampling.BOX if is_smaller else Image.Resampling.BILINEAR
        planes = [plane.resize(new_size, resampling) for plane in planes]
    padding = [(total // 2, total - total // 2) for total in (size[0] - height, size[1] - width, 0)]
    return np.pad(round_to_dtype(np.dstack([*map(np.asarray, planes)]), x.dtype), padding)


def round_to_dtype(x: np.ndarray, dtype: Any) -> np.ndarray:
    return (x if np.dtype(dtype).kind == "f" else np.rint(x)).astype(dtype)


def predict_tiles(session: Any, x: np.ndarray, metadata: dict[str, Any]) -> np.ndarray:
    """Returns the class scores per pixel of an image of any size, as a weighted sum of overlapping tiles."""
    tile_size, size, starts, weights = metadata["normalization"]["raw_shape"][:2], x.shape[:2], [], []
    x = np.pad(x, [(0, max(tile_size[0] - size[0], 0)), (0, max(tile_size[1] - size[1], 0)), (0, 0)], "symmetric")
    for length, tile_length, stride in zip(x.shape, tile_size, metadata["resizing"]["tile_steps"], strict=False):
        starts.append([*range(0, length - tile_length, stride), length - tile_length])
        border_distance = np.minimum(np.arange(tile_length), np.arange(tile_length)[::-1]) + 0.5
        weights.append(np.sin(np.pi / 2 * np.minimum(border_distance / max(tile_length - stride, 1), 1)) ** 2)
    scores = np.zeros((*x.shape[:2], len(metadata["class_names"])), np.float32)
    for top, left in itertools.product(*starts):
        window = np.s_[top : top + tile_size[0], left : left + tile_size[1]]
        scores[window] += np.outer(*weights)[..., None] * session.run(None, {"input": x[window][None]})[0][0]
    return scores[: size[0], : size[1]]


def write_mask(image_path: str, class_indices: np.ndarray, encoding: dict[str, Any]) -> None:
    """Writes the mask at the size of the image, with the pixel values or colors of the training masks."""
    size = open_image(image_path)[0].size[::-1]
    nearest = [(2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(class_indices.shape, size, strict=True)]
    values = np.array(encoding["values"], np.min_scalar_type(np.max(encoding["values"])))
    mask = Image.fromarray((values[:, 0] if values.shape[1] == 1 else values)[class_indices[np.ix_(*nearest)]])
    if encoding["palette"]:
        mask.putpalette(np.ravel(encoding["palette"]).tolist())
    Path("predictions").mkdir(exist_ok=True)
    with Path("predictions", f"{Path(image_path).stem}_mask.png").open("xb") as file:  # never overwrites a file
        mask.save(file, "PNG")


def detect_objects(session: Any, x: np.ndarray, metadata: dict[str, Any]) -> np.ndarray:
    """Returns a row of x_min, y_min, x_max, y_max, score and class index for each object in the image `x`."""
    import tiled_detection  # `cnf-jax export` writes it beside this script

    size, tile_size = x.shape[:2], metadata["normalization"]["raw_shape"][:2]
    tiles = tiled_detection.list_tiles(size, metadata["resizing"]["scale_rule"], tile_size)
    inputs = tiled_detection.cut_tiles(
        x, tiles, tile_size, lambda image, new_size: resize_with_padding(image, new_size, np.inf)
    )
    outputs = (session.run(None, {"input": tile[None]})[0][0] for tile in inputs)
    return tiled_detection.merge_tiles(outputs, tiles, tile_size, size, tiled_detection.DEFAULT_MIN_SCORE)


def main(model_path: str, *image_paths: str) -> None:
    session = onnxruntime.InferenceSession(Path(model_path).read_bytes())
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    if metadata["resizing"]["kind"] == "volume":
        sys.exit("error: this script does not read or resample NIfTI and DICOM files. Use cnf-jax predict.")
    if metadata["normalization"]["raw_shape"][2:] not in ([1], [3]) or metadata["resizing"]["kind"] == "audio":
        sys.exit(f"error: this script reads gray or RGB images, but the model takes {session.get_inputs()[0].shape}.")
    for path in image_paths:
        x = load_image(path, metadata)
        if "scale_rule" in metadata["resizing"]:
            for *corners, score, label in detect_objects(session, x, metadata).tolist():
                print(path, metadata["class_names"][int(label)], f"{score:.6g}", *np.round(corners, 2), sep="\t")
            continue
        if "tile_steps" in metadata["resizing"]:
            write_mask(path, predict_tiles(session, x, metadata).argmax(-1), metadata["mask"])
            continue
        for output, (values,) in zip(session.get_outputs(), session.run(None, {"input": x[None]}), strict=True):
            if output.name == "mask_probabilities":
                write_mask(path, values.argmax(-1), metadata["mask"])
            elif "thresholds" in metadata:
                labels = itertools.compress(metadata["class_names"], values >= np.array(metadata["thresholds"]))
                print(path, ";".join(labels), *(f"{value:.6g}" for value in values), sep="\t")
            else:
                label = [metadata["class_names"][values.argmax()]] if output.name == "label_probabilities" else []
                print(path, *label, *(f"{value:.6g}" for value in np.ravel(values)), sep="\t")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"error: {error}")
