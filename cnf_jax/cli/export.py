"""The `cnf-jax export` command."""

from cnf_jax.cli.arguments import MODEL_FLAGS, Arguments, Command, load_model, reject_overrides
from cnf_jax.errors import UserError
from cnf_jax.runtime.filesystem import as_path


def run_command(arguments: Arguments) -> None:
    flags = arguments.flags
    if not arguments.positional or not flags.output:
        raise UserError("MODEL and --output are required, as in: cnf-jax export runs/a --output=model.onnx")
    reject_overrides(arguments)

    from cnf_jax.exporters.model_export import export, list_script_files

    script_path = as_path(flags.script) if flags.script else None
    if script_path and (script_path.suffix != ".py" or not flags.output.lower().endswith(".onnx")):
        raise UserError("The script runs ONNX from Python, so --script must end in .py and --output in .onnx.")
    trained = load_model(arguments.positional[0], flags)
    script_files = list_script_files(trained, script_path) if script_path else {}
    for path, content in script_files.items():
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} exists, and differs from the script. Choose another --script.")
    path = export(trained, flags.output)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:,.2f} MB)")
    for path, content in script_files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        print(f"Wrote {path}")


COMMAND = Command(
    description="Export a model as ONNX or StableHLO, from raw inputs to probabilities, values or candidate boxes.",
    synopsis="cnf-jax export MODEL --output=FILE [--script=FILE]",
    flags={
        "output": "The file to write, with the suffix .onnx or .stablehlo.",
        "script": "Also write a Python script to this path, which predicts images with only onnxruntime and Pillow.",
        **MODEL_FLAGS,
    },
    examples="""
        cnf-jax export runs/photos --output=model.onnx
        cnf-jax export runs/photos --output=app/model.onnx --script=app/predict_onnx.py
        cnf-jax export runs/photos --output=model.stablehlo
    """,
    run=run_command,
    max_positional_count=1,
)
