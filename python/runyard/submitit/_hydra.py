"""The settings of `hydra/launcher=runyard`, and what each of its jobs does.

Workers unpickle both, so they are here and not in the plugin, which an image may lack.
"""

# OmegaConf reads the annotations, and takes only the spellings of `typing`.
# ruff: noqa: UP006, UP035

import contextlib
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional, Sequence

from .._callee import save
from ._environment import JobEnvironment, results_folder
from .helpers import Checkpointable

# In the results: what Hydra has returned for a task that failed.
FAILURE = "hydra.rank{}.failure"


@dataclass
class Settings:
    """Those of the submitit launcher, with its defaults, and the last two."""

    _target_: str = "hydra_plugins.runyard_launcher.RunyardLauncher"
    submitit_folder: str = "${hydra.sweep.dir}/.submitit/%j"
    name: str = "${hydra.job.name}"
    timeout_min: int = 60
    nodes: int = 1
    tasks_per_node: int = 1
    cpus_per_task: Optional[int] = None
    cpus_per_gpu: Optional[int] = None
    gpus_per_node: Optional[int] = None
    gpus_per_task: Optional[int] = None
    gres: Optional[str] = None
    mem_gb: Optional[int] = None
    mem_per_cpu: Optional[str] = None
    mem_per_gpu: Optional[str] = None
    account: Optional[str] = None
    partition: Optional[str] = None
    qos: Optional[str] = None
    constraint: Optional[str] = None
    exclude: Optional[str] = None
    comment: Optional[str] = None
    additional_parameters: Dict[str, Any] = field(default_factory=dict)
    setup: Optional[List[str]] = None
    array_parallelism: Optional[int] = None
    signal_delay_s: int = 120
    max_num_timeout: int = 0
    stderr_to_stdout: bool = False
    backend: Optional[str] = None
    job: Dict[str, Any] = field(default_factory=dict)


class Point(Checkpointable):
    """Runs the application with one set of overrides."""

    def __init__(self, context: Any, function: Any, config: Any, singletons: Any) -> None:
        self.context, self.function, self.config = context, function, config
        self.singletons = singletons

    def __call__(self, number: int, overrides: Sequence[str]) -> Any:
        from hydra.core import singleton, utils
        from omegaconf import open_dict

        singleton.Singleton.set_state(self.singletons)
        utils.setup_globals()
        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = JobEnvironment().job_id, number
        returned = utils.run_job(
            task_function=self.function,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=self.context,
        )
        if returned.status == utils.JobStatus.FAILED:
            with contextlib.suppress(Exception):  # Not every exception can be pickled.
                save(results_folder() / FAILURE.format(JobEnvironment().global_rank), returned)
        # Hydra returns the application's exception, and the run would count as a success.
        _ = returned.return_value
        return returned
