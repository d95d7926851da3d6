"""A model specification with weights."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from cnf_jax.errors import UserError
from cnf_jax.fabric.naming import from_named, to_named
from cnf_jax.inference import subnetworks
from cnf_jax.inference.compiled_model import CompiledModel
from cnf_jax.inference.display import format_html
from cnf_jax.inference.ensemble import Ensemble
from cnf_jax.inference.inputs import convert_example, convert_inputs, has_mixed_shapes
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.predictor import Predictor
from cnf_jax.tasks.tiled_detection import DEFAULT_MIN_SCORE, EVALUATION_MIN_SCORE


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainedModel(ModelSpec):
    """A model with its weights, its preprocessing and its targets, as `cnf_jax.load` returns it.

    Attributes:
        model: The Linen module, for `model.apply(variables, preprocessing(raw))`.
        variables: Its weights and batch statistics.
        preprocessing: Maps a batch of raw examples to the module's inputs.
        file_intake: The input specification. `file_intake.read(path)` reads a file as training read it.
        targets: The `TargetSpec` of each output.
        class_names: The names of the classes or values of the first target.
        classes: The same for each target, by "label" and "mask".
        card: For a pretrained model, its test score, and the authors and license terms of its data.

    Examples:
        >>> import cnf_jax
        >>> cnf_jax.load("part_labels_sparse").class_names
        ('hair', 'skin', 'background')
    """

    variables: Any = field(repr=False)
    _compiled_models: dict[Hashable, CompiledModel] = field(default_factory=dict, repr=False)

    @classmethod
    def from_variables(cls, model_spec: ModelSpec, variables: Any) -> "TrainedModel":
        fields = {each.name: getattr(model_spec, each.name) for each in dataclasses.fields(model_spec)}
        return cls(**fields | {"variables": variables})

    @classmethod
    def from_named(cls, model_spec: ModelSpec, arrays: Mapping[str, Any], *, strict: bool = True) -> "TrainedModel":
        """Creates the model from `arrays`, by stored name. With `strict`, an unused array raises `UserError`."""
        variables = from_named(arrays, model_spec.variable_shapes, strict=strict)
        return cls.from_variables(model_spec, jax.device_put(variables))

    def predict(
        self,
        raw: Any,
        *,
        precision: str = "auto",
        batch_size: int | None = None,
        min_score: float = DEFAULT_MIN_SCORE,
        mirror: bool = False,
        ensemble: Sequence["TrainedModel"] = (),
    ) -> Any:
        """Predicts a batch or one example.

        Channels, scale and size are converted as for a file. Masks are predicted in blended tiles.

        Args:
            raw: An array, a Pillow image or a list of them, of any size, with values as the data set stores them.
                The axis of a single channel may be omitted.
            precision: "auto", "float32" or "bfloat16".
            batch_size: The number of examples per device call. By default it follows from the input size.
            min_score: For a detector, the lowest score of a returned box.
            mirror: Whether to average the predictions of each example and its mirror image. Not for detectors.
            ensemble: Other models of the same classes or values, whose predictions are averaged with this one's.

        Returns:
            A NumPy array of probabilities per example or per pixel, at the size of `raw`, or of regression values in
            the units of the data. A joint model returns `{"label": ..., "mask": ...}`. A detector returns an
            array per image, or a list of them, with a row of x_min, y_min, x_max, y_max, score and class index per box.

        Examples:
            >>> import cnf_jax, numpy as np
            >>> cnf_jax.load("runs/quickstart").predict(np.zeros((3, 8, 8), np.uint8)).shape
            (3, 10)
        """
        if not self.has_pixel_target and has_mixed_shapes(raw):
            options: dict[str, Any] = {"min_score": min_score, "mirror": mirror, "ensemble": ensemble}
            predictions = list(self.predict_each(raw, precision=precision, batch_size=batch_size, **options))
            return predictions if self.is_detector else np.stack(predictions)
        batch, is_single = convert_inputs(raw, self)
        if (mirror or ensemble) and len(batch):
            ensemble_predictor = self.create_ensemble(ensemble, mirror, precision, batch_size)
            examples = zip(batch, *(convert_inputs(raw, member)[0] for member in ensemble), strict=True)
            means = list(ensemble_predictor.predict_stream(examples))
            return _unwrap_single_target(means[0] if is_single else jax.tree.map(lambda *rows: np.stack(rows), *means))
        predictor = self.create_predictor(precision, batch_size, min_score)
        if self.is_detector:
            predictions = list(map(_unwrap_single_target, predictor.predict_stream(batch)))
            return predictions[0] if is_single else predictions
        batches = predictor.predict_column(batch)
        return _unwrap_single_target(_concatenate_batches(batches, is_single))

    def predict_each(
        self,
        examples: Iterable[np.ndarray],
        *,
        precision: str = "auto",
        batch_size: int | None = None,
        min_score: float = DEFAULT_MIN_SCORE,
        mirror: bool = False,
        ensemble: Sequence["TrainedModel"] = (),
    ) -> Iterator[Any]:
        """Predicts a stream of examples, with one compilation for all of them.

        Args:
            examples: Single examples, each as `predict` takes one. They may differ in size.
            precision: "auto", "float32" or "bfloat16".
            batch_size: The number of examples or tiles per device call.
            min_score: For a detector, the lowest score of a returned box.
            mirror: Whether to average the predictions of each example and its mirror image. Not for detectors.
            ensemble: Other models of the same classes or values, whose predictions are averaged with this one's.

        Returns:
            An iterator over what `predict` returns for each example.

        Examples:
            >>> import cnf_jax, numpy as np
            >>> images = (np.zeros((side, side), np.uint8) for side in (8, 16))
            >>> [each.shape for each in cnf_jax.load("runs/quickstart").predict_each(images)]
            [(10,), (10,)]
        """
        if mirror or ensemble:
            predictor, members = self.create_ensemble(ensemble, mirror, precision, batch_size), (self, *ensemble)
            member_examples = ([convert_example(example, member) for member in members] for example in examples)
            return map(_unwrap_single_target, predictor.predict_stream(member_examples))
        converted_examples = (convert_example(example, self) for example in examples)
        predictions = self.create_predictor(precision, batch_size, min_score).predict_stream(converted_examples)
        return map(_unwrap_single_target, predictions)

    def features(self, raw: ArrayLike, *, precision: str = "auto", batch_size: int | None = None) -> Any:
        """Computes the feature maps of the last layer.

        Args:
            raw: A batch or one example, as `predict` takes it.
            precision: "auto", "float32" or "bfloat16".
            batch_size: The number of examples per device call.

        Returns:
            A tuple with one array per scale, finest first.

        Examples:
            >>> import cnf_jax, numpy as np
            >>> cnf_jax.load("runs/quickstart").features(np.zeros((3, 8, 8), np.uint8))[0].shape[:-1]
            (3, 8, 8)
        """
        if not hasattr(self.model, "features"):
            raise UserError(f"The model {self.model_name!r} has no `features` method.")
        batch, is_single = convert_inputs(raw, self)
        batches = self._get_compiled_model("features", precision).run_column(self.variables, batch, batch_size)
        return _concatenate_batches(batches, is_single)

    def with_edges(self, labels: Iterable[str]) -> "TrainedModel":
        """Removes all edges of a fabric except `labels`.

        Args:
            labels: The edges to keep, as in "layer_3/down_to_2".

        Returns:
            A fabric that computes what this one would with the outputs of the other edges set to zero.

        Examples:
            >>> import cnf_jax
            >>> trained = cnf_jax.load("runs/quickstart")
            >>> (path,) = cnf_jax.strongest_paths(trained, 1)
            >>> cnf_jax.summarize(trained.with_edges(path.edges).model, (8, 8, 1)).paths
            1
        """
        return self.from_named(subnetworks.select_edges(self, labels), to_named(self.variables), strict=False)

    def at_exit(self, depth: int) -> "TrainedModel":
        """Truncates a fabric at one of its early exits.

        Args:
            depth: One of the `model.exits` that the fabric was trained with.

        Returns:
            The first `depth` layers and their exit head, as a separate model.

        Examples:
            Zero weights replace those of a run with `model.layers=4` and `model.exits=(2,)`:

            >>> import cnf_jax, dataclasses, jax, numpy as np
            >>> base = cnf_jax.load("runs/quickstart")
            >>> spec = dataclasses.replace(base, options=base.options | {"layers": 4, "exits": (2,)})
            >>> zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), spec.variable_shapes)
            >>> full = dataclasses.replace(spec, variables=zeros)
            >>> full.model.layers, full.at_exit(2).model.layers
            (4, 2)
            >>> full.at_exit(3)
            Traceback (most recent call last):
            cnf_jax.errors.UserError: This model has no exit after 3 layers. Choose from 2.
        """
        return self.from_named(subnetworks.select_exit(self, depth), to_named(self.variables), strict=False)

    def create_predictor(
        self, precision: str = "auto", batch_size: int | None = None, min_score: float = EVALUATION_MIN_SCORE
    ) -> Predictor:
        if not 0 <= min_score <= 1:
            raise UserError(f"The minimum score must be a number from 0 to 1, not {min_score}.")
        return Predictor(self, self._get_compiled_model("predict", precision), self.variables, batch_size, min_score)

    def create_ensemble(
        self, others: Sequence["TrainedModel"], mirror: bool, precision: str = "auto", batch_size: int | None = None
    ) -> Ensemble:
        if not isinstance(others, Sequence) or not all(isinstance(other, TrainedModel) for other in others):
            raise UserError("ensemble must be a list of the models that cnf_jax.load returns.")
        return Ensemble([member.create_predictor(precision, batch_size) for member in (self, *others)], bool(mirror))

    def _get_compiled_model(self, method: str, precision: str) -> CompiledModel:
        # `dataclasses.replace` shares the cache, so the key has everything that a compiled model depends on.
        targets = tuple((each.name, each.task_name, each.output_names, repr(each.parameters)) for each in self.targets)
        key = (method, precision, self.model_name, repr(self.options), targets, self.preprocessing)
        if key not in self._compiled_models:
            self._compiled_models[key] = CompiledModel(self.model_spec, method, precision)
        return self._compiled_models[key]

    @property
    def model_spec(self) -> ModelSpec:
        """The specification alone, which holds no reference to the weights."""
        return ModelSpec(**{each.name: getattr(self, each.name) for each in dataclasses.fields(ModelSpec)})

    def _repr_html_(self) -> str:
        return format_html(self)


def _concatenate_batches(batches: Iterable[tuple[slice, Any]], is_single: bool) -> Any:
    outputs = [output for _, output in batches]
    return jax.tree.map(lambda *parts: parts[0][0] if is_single else np.concatenate(parts), *outputs)


def _unwrap_single_target(predictions: dict[str, np.ndarray]) -> Any:
    return predictions if len(predictions) > 1 else next(iter(predictions.values()))
