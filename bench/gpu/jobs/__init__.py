"""The whole jobs of the headline table. Their data are synthetic, so they need no files."""

from functools import partial

from bench.gpu.contenders import MODES
from bench.gpu.jobs import converted, convnet, lwta, regression
from bench.gpu.jobs._common import FASTSB, FASTSB_WITHOUT_GRAPH
from bench.gpu.settings import Settings
from bench.gpu.supervisor import Task
from bench.gpu.timing import time_contender

JOBS = (
    regression.MLP_FIT,
    convnet.STEP,
    convnet.SAMPLE,
    *lwta.STEPS,
    converted.FIT,
    regression.ESTIMATOR_FIT,
)
COLUMNS = (FASTSB, *MODES, FASTSB_WITHOUT_GRAPH)


def task_name(job: str, column: str, form: str) -> str:
    return " / ".join(filter(None, (job, column, form)))


def tasks(settings: Settings) -> list[Task]:
    """Return a task for each contender: column after column, so that the compilers come last."""
    return [
        Task(
            task_name(job.name, column, form),
            partial(
                time_contender,
                partial(job.build, column, form, settings),
                settings,
                profile=column == FASTSB,
            ),
            seconds=240 if column in MODES and MODES[column].compiled else 90,
            seconds_alone=60,
        )
        for column in COLUMNS
        for job in JOBS
        for form in job.forms.get(column, ())
    ]
