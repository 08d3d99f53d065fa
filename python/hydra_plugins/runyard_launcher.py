"""`hydra/launcher=runyard` runs a `--multirun` as a sweep. Hydra finds it by this folder."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf

from runyard.client import _call
from runyard.submitit import AutoExecutor, Job, core
from runyard.submitit._hydra import FAILURE, Point, Settings

log = logging.getLogger(__name__)
ConfigStore.instance().store(
    group="hydra/launcher", name="runyard", node=Settings, provider="runyard"
)


class RunyardLauncher(Launcher):  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        self.settings = {
            name: OmegaConf.to_container(it, resolve=True) if OmegaConf.is_config(it) else it
            for name, it in settings.items()
        }

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.context, self.function, self.config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[Any]:
        settings = dict(self.settings)
        keys = {f"runyard_{key}": value for key, value in settings.pop("job").items()}
        executor = AutoExecutor(settings.pop("submitit_folder"), settings.pop("backend"))
        executor.update_parameters(**settings, **keys)
        sweep = self.config.hydra.sweep
        Path(sweep.dir).mkdir(parents=True, exist_ok=True)
        if "mode" in sweep:
            Path(sweep.dir).chmod(int(str(sweep.mode), 8))
        point = Point(self.context, self.function, self.config, Singleton.get_state())
        numbers = range(initial_job_idx, initial_job_idx + len(job_overrides))
        jobs = executor.map_array(point, numbers, map(list, job_overrides))
        for number, job, overrides in zip(numbers, jobs, job_overrides):
            log.info("\t#%d is %s: %s", number, job.job_id, " ".join(filter_overrides(overrides)))
        return [_returned(*it) for it in zip(jobs, job_overrides)]


def _returned(job: Job[Any], overrides: Sequence[str]) -> Any:
    """A sweeper may go on after a job has failed."""
    try:
        return job.results()[0]
    except core.utils.UncompletedJobError as error:
        returned = JobReturn(overrides=overrides, status=JobStatus.FAILED, _return_value=error)
        cause = job._status().cause
        # Sweepers tell the application's exceptions apart by their types.
        with contextlib.suppress(Exception), job._results() as folder:
            returned = _call.load(folder / FAILURE.format(cause and cause.rank))
            returned._return_value.__cause__ = error
        return returned
