"""From checked engines to an executor, with its streams running."""

from collections.abc import Mapping

from ortserve.bundle.manifest import GraphSpec
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import ConfigError
from ortserve.executor.checked import CheckedEngine
from ortserve.executor.devices import DeviceWatch
from ortserve.executor.executor import Executor
from ortserve.executor.queue import GraphQueue
from ortserve.executor.row_sizes import RowSizes
from ortserve.executor.running_ratio import RunningRatio
from ortserve.pipeline.call import VersionId
from ortserve.telemetry.metrics import Metrics
from ortserve.telemetry.variables import exporter_names


def open_executor(
    identity: VersionId,
    entry: ModelEntry,
    engines: Mapping[str, CheckedEngine],
    devices: DeviceWatch,
    settings: Settings,
    metrics: Metrics,
) -> Executor:
    plans = {graph: each.checked for graph, each in engines.items()}
    sizes = {
        graph: RowSizes(
            each.engine.spec,
            plans[graph].plan.setup.growth,
            settings.max_run_bytes,
            _max_shapes(entry, each.engine.spec),
        )
        for graph, each in engines.items()
    }
    second = next(iter(plans.values())).plan.setup.second_pass
    second_pass_share = RunningRatio(second.expected_share if second else 0, kept=0.999)
    observe_second_pass = metrics.second_pass_observer(identity, second_pass_share)
    observe_batch = metrics.batch_observer(identity)
    queues = {
        graph: GraphQueue(
            each.engines(observe_second_pass),
            each.checked,
            sizes[graph],
            devices,
            observe_batch,
            max_wait_s=entry.config.batching.max_wait_ms / 1000,
            is_traced=bool(exporter_names()),
        )
        for graph, each in engines.items()
    }
    return Executor(queues, plans, devices, second_pass_share)


def _max_shapes(entry: ModelEntry, spec: GraphSpec) -> dict[str, tuple[int, ...]]:
    limits = {name: each.max_shape for name, each in (entry.config.inputs or {}).items() if each.max_shape}
    shapes = {each.name: list(each.shape) for each in spec.inputs} if spec.raw_inputs else {}
    for name, most in limits.items():
        if name not in shapes or len(most) != len(shapes[name]):
            raise ConfigError(f"inputs.{name}.max_shape must have the axes of an input's row, and those are {shapes}")
    return limits
