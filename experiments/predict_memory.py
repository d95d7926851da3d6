"""Measures the peak resident memory of `cnf-jax predict` on 48-megapixel PNGs, with an empty compilation cache.

python experiments/predict_memory.py MODEL... [--images rgb_noise gray_smooth ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

HEIGHT, WIDTH = 6000, 8000
_CHANNEL_COUNTS = {"rgb": 3, "rgba": 4, "gray": 1, "palette": 1, "grayalpha": 2, "rgbkey": 3, "gray16": 1, "rgb16": 3}
IMAGE_NAMES = [f"{mode}_{content}" for mode in _CHANNEL_COUNTS for content in ("noise", "smooth")]

# VmHWM restarts at exec, unlike ru_maxrss, which includes the memory of the parent process.
_MEASURED_COMMAND = """
import atexit, pathlib, runpy
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
runpy.run_module("cnf_jax.cli", run_name="__main__")
"""


def write_image(directory: Path, name: str) -> Path:
    """Writes the PNG `name`, which is one of `IMAGE_NAMES`, and returns its path."""
    mode, content = name.split("_")
    shape, generator = (HEIGHT, WIDTH, _CHANNEL_COUNTS[mode]), np.random.default_rng(0)
    if content == "noise":
        pixels = generator.integers(256, size=shape, dtype=np.uint8)
    else:
        row = np.linspace(0, 255, WIDTH).astype(np.uint8)
        pixels = np.broadcast_to(row[:, None], shape).copy()
    path, level = directory / f"{name}.png", 0 if content == "noise" else 1
    if mode.endswith("16"):
        path.write_bytes(imagecodecs.png_encode(pixels.squeeze() * np.uint16(257), level))
        return path
    image = Image.fromarray(pixels.squeeze())
    if mode == "rgbkey":
        image.info["transparency"] = (0, 0, 0)
    if mode == "palette":
        image.putpalette(generator.bytes(768))
    image.save(path, compress_level=level)
    return path


def measure_peak_gib(model: str, image_path: Path) -> float:
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["predict", model, str(image_path), f"--output={directory}/output"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache", "JAX_PLATFORMS": "cpu"}
        environment.pop("XLA_FLAGS", None)
        output = subprocess.check_output([sys.executable, "-c", _MEASURED_COMMAND, *arguments], env=environment)
    return int(output.split()[-1]) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="Names of pretrained models, or workdirs.")
    parser.add_argument("--images", nargs="+", choices=IMAGE_NAMES, default=IMAGE_NAMES)
    arguments = parser.parse_args()
    print("| Image | Model | Peak GiB |\n|---|---|---|")
    for name in arguments.images:
        with tempfile.TemporaryDirectory() as directory:
            path = write_image(Path(directory), name)
            for model in arguments.models:
                print(f"| {name} | {model} | {measure_peak_gib(model, path):.3f} |", flush=True)


if __name__ == "__main__":
    main()
