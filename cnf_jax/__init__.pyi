# The only list of the package's exports. Type checkers read it, and `__init__.py` parses it to import them lazily.
# To add an export, write `from .module import name as name`, or `name = package.module.attribute`.

# These imports let type checkers resolve the documented submodules, and those of the registries below.
import cnf_jax.configs.base
import cnf_jax.data.builders
import cnf_jax.fabric.naming
import cnf_jax.models.freezing
import cnf_jax.tailoring.embedding
import cnf_jax.tasks.registry
import cnf_jax.training.optimizers
import cnf_jax.zoo.timm  # noqa: F401

from . import configs as configs
from . import data as data
from . import fabric as fabric
from . import hosts as hosts
from . import models as models
from . import states as states
from . import tailoring as tailoring
from . import tasks as tasks
from . import training as training
from . import zoo as zoo
from .configs.registry import get_config as get_config
from .configs.registry import list_configs as list_configs
from .data.dataset import Dataset as Dataset
from .data.dataset import TargetSpec as TargetSpec
from .data.registry import load_dataset as load_dataset
from .errors import UserError as UserError
from .evaluation.evaluator import evaluate as evaluate
from .exporters.model_export import export as export
from .fabric.rules import EdgeRule as EdgeRule
from .fabric.rules import NodeRule as NodeRule
from .inference.display import draw_fabric as draw_fabric
from .inference.trained_model import TrainedModel as TrainedModel
from .models.layer_states import WithStates as WithStates
from .models.registry import create_model as create_model
from .models.registry import list_models as list_models
from .models.summary import summarize as summarize
from .plots.boxes import draw_boxes as draw_boxes
from .plots.overlays import overlay as overlay
from .pruning.importance import importances as importances
from .pruning.paths import strongest_paths as strongest_paths
from .pruning.pipeline import prune as prune
from .reports.model_comparison import compare as compare
from .reports.run_plots import plot as plot
from .runtime.hardware import choose_execution as choose_execution
from .states.combiners import Combiner as Combiner
from .sweeps.run import sweep as sweep
from .tasks.base import Task as Task
from .tasks.metrics import Metric as Metric
from .training.run import train as train
from .zoo.model_sources import list_pretrained as list_pretrained
from .zoo.serialization import load as load

__version__: str

register_combiner = states.combiners.COMBINERS.register
register_dataset = data.registry.DATASETS.register
register_edge = fabric.rules.EDGES.register
register_loss = tasks.registry.LOSSES.register
register_metric = tasks.registry.METRICS.register
register_model = models.registry.MODELS.register
register_node = fabric.rules.NODES.register
register_optimizer = training.optimizers.OPTIMIZERS.register
register_task = tasks.registry.TASKS.register
