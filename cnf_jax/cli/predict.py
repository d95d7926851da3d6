"""The `cnf-jax predict` command."""

import contextlib
import sys

from cnf_jax.cli.arguments import MODEL_FLAGS, Arguments, Command, load_model, reject_overrides
from cnf_jax.errors import UserError
from cnf_jax.runtime.filesystem import as_path


def run_command(arguments: Arguments) -> None:
    if len(arguments.positional) < 2:
        raise UserError("MODEL and FILES are required, as in: cnf-jax predict runs/a photos/")
    reject_overrides(arguments)
    source, *paths = arguments.positional
    output = as_path(arguments.flags.output) if arguments.flags.output else None

    from cnf_jax.data.custom.parallel import show_progress
    from cnf_jax.data.custom.prediction_inputs import list_examples, list_inputs
    from cnf_jax.runtime import hardware
    from cnf_jax.tasks.detection_writers import BoxPictureWriter

    precision = arguments.flags.precision or "auto"
    hardware.choose_execution(precision)  # validates `precision` before any file is read
    errors: list[UserError] = []

    def report_error(error: UserError) -> None:
        errors.append(error)
        print(error, file=sys.stderr)

    sources = _list_run_directories(source) if arguments.flags.ensemble else [source]
    (trained, *others), predicted_count = (load_model(each, arguments.flags) for each in sources), 0
    min_score, overlays = arguments.flags["min-score"].value, arguments.flags.overlays
    if (min_score or overlays) and not trained.is_detector:
        raise UserError("--min-score and --overlays are for detectors. Remove them.")
    predictor = (
        trained.create_ensemble(others, arguments.flags.mirror, precision)
        if others or arguments.flags.mirror
        else trained.create_predictor(precision, min_score=_parse_score(min_score))
    )
    files = list_inputs(paths, report_error, trained.file_intake)
    inputs = list_examples(files, trained.file_intake, report_error)
    pictures = overlays and BoxPictureWriter(inputs, as_path(overlays), trained.file_intake, trained.class_names)
    hardware.enable_compilation_cache()
    with contextlib.ExitStack() as stack:
        # `--output` belongs to the last target, so a joint model prints its labels and writes its masks.
        writers = {
            name: stack.enter_context(task.open_writer(inputs, None if index else output, trained.file_intake))
            for index, (name, task) in enumerate(reversed(trained.tasks.items()))
        }
        output_writer = writers[trained.targets[-1].name]
        input_paths = show_progress(output_writer.input_paths, "Predicting")
        for path, predictions in predictor.predict_files(input_paths, report_error):
            for name, prediction in predictions.items():
                writers[name].write(path, prediction)
                if pictures:
                    pictures.write(path, prediction)
            predicted_count += 1
        if not predicted_count:  # inside the block, so that an existing table is not replaced
            raise UserError(f"None of the {len(errors):,} file(s) could be read. They are listed above.")
    if output_writer.output:
        print(f"Wrote {predicted_count:,} prediction(s) to {output_writer.output}", file=sys.stderr)
    if errors:
        file_count = predicted_count + len(errors)
        raise UserError(f"{len(errors):,} of {file_count:,} files could not be read, and are listed above.")


def _list_run_directories(source: str) -> list[str]:
    from cnf_jax.runtime import filesystem
    from cnf_jax.training.workdir import find_workdir

    directory = filesystem.as_location(source)
    with filesystem.wrap_storage_errors(f"Cannot read {directory}"):
        children = [directory / child.name for child in filesystem.list_children(directory)]
        workdirs = sorted(str(child) for child in children if child.is_dir() and find_workdir(child))
    if len(workdirs) < 2:
        raise UserError(f"{source} contains {len(workdirs)} run(s). --ensemble needs several, such as a sweep's folds.")
    print(f"Averaging {len(workdirs)} runs:", *workdirs, sep="\n  ", file=sys.stderr)
    return workdirs


def _parse_score(text: str | None) -> float:
    from cnf_jax.tasks.tiled_detection import DEFAULT_MIN_SCORE

    try:
        return float(text or DEFAULT_MIN_SCORE)
    except ValueError as error:
        raise UserError(f"--min-score must be a number from 0 to 1, not {text!r}.") from error


COMMAND = Command(
    description="Predict files: class probabilities, regression values or boxes as CSV, or masks at each file's size.",
    synopsis="cnf-jax predict MODEL FILES... [--output=PATH]",
    flags={
        "output": "For classes or values, a CSV file or a directory. Default: standard output. "
        "For boxes, also a .json file of COCO results. "
        "For masks, a directory, or a file for a single mask. Default: predictions.",
        "min-score": "For boxes, the lowest score to write. Default: 0.25.",
        "overlays": "For boxes, a directory for pictures of the images with their boxes.",
        "mirror": "Average the predictions of each input and its mirror image. Not for boxes.",
        "ensemble": "MODEL is a directory of runs, such as a sweep over data.fold. Average their predictions.",
        "precision": "float32, bfloat16 or auto. Default: auto.",
        **MODEL_FLAGS,
    },
    examples="""
        cnf-jax predict runs/photos cat.jpg dog.jpg
        cnf-jax predict runs/photos new_photos/ --output=predicted.csv
        cnf-jax predict runs/gun_point GunPoint_TEST.ts
        cnf-jax predict runs/cells slides/ --output=masks/
        cnf-jax predict runs/folds slides/ --ensemble --mirror
        cnf-jax predict runs/blood slides/ --output=boxes.csv --overlays=pictures/
    """,
    run=run_command,
    max_positional_count=sys.maxsize,
    boolean_flags=("mirror", "ensemble"),
)
