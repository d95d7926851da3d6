"""Generates the HTML API reference from the docstrings, with pdoc.

Usage: python docs/build_api_reference.py OUTPUT_DIRECTORY
"""

import importlib
import sys
import warnings
from pathlib import Path

import cnf_jax

PUBLIC_API = {
    "cnf_jax": cnf_jax.__all__,
    "cnf_jax.configs.base": ["default_config"],
    "cnf_jax.data.builders": [
        "MnistBuilder",
        "Cifar10Builder",
        "Cifar100Builder",
        "TinyImagenetBuilder",
        "PartLabelsBuilder",
    ],
    "cnf_jax.fabric.naming": ["to_named", "from_named"],
    "cnf_jax.hosts": ["join"],
    "cnf_jax.models.freezing": ["spare_backbone"],
    "cnf_jax.tailoring.embedding": [
        "Conv",
        "average_pool",
        "max_pool",
        "bilinear_upsample",
        "nearest_upsample",
        "convolution",
        "maxout",
        "dense_on_sparse",
        "chain",
        "unet",
    ],
    "cnf_jax.zoo.timm": ["load_timm_resnet18"],
}
"""The public names of each module."""

PUBLIC_METHODS = {
    "TrainedModel": ["predict", "predict_each", "features", "with_edges", "at_exit"],
    "WithStates": ["states", "features"],
}
"""The public methods of the exported classes. The reference omits their other methods."""

_FLAX_FIELDS = ("name", "parent", "scope")  # Flax adds them to every module


def build_reference(output_directory: Path) -> None:
    import pdoc

    for module_name, names in PUBLIC_API.items():
        module = importlib.import_module(module_name)
        # pdoc documents the names in `__all__`, and needs the lazy exports in the module's namespace.
        vars(module).update({name: getattr(module, name) for name in names}, __all__=names)
    pdoc.render.configure(docformat="google", show_source=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="pdoc")  # such as an annotation that cannot be resolved
        exports = pdoc.doc.Module.from_name("cnf_jax").members
        for class_name, method_names in PUBLIC_METHODS.items():
            for name, member in exports[class_name].members.items():
                if name in _FLAX_FIELDS or (member.kind == "function" and name not in ("__init__", *method_names)):
                    member.docstring = "@private"
        pdoc.pdoc(*PUBLIC_API, output_directory=output_directory)
    print(f"Wrote {output_directory / 'index.html'}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build_reference(Path(sys.argv[1]))
