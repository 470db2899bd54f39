"""What becomes of a file whose reading failed through no fault in its content."""

import logging

from exporter.errors import Unreadable
from exporter.reading.pool import WorkerCrashed
from exporter.watching.intake import Intake
from exporter.watching.tasks import Task

log = logging.getLogger(__name__)

FEW_FAILURES = 3
MOST_STORAGE_FAILURES = 8
LONGEST_BACK_OFF = 300


def attempt(intake: Intake, task: Task, final: bool) -> bool:
    """True if the task is done with."""
    try:
        intake.take(task, final)
    except FileNotFoundError:
        pass  # The next scan tells whether it is gone for good.
    except (OSError, WorkerCrashed) as error:
        return _give_up_or_back_off(intake, task, error, final)
    return True


def _give_up_or_back_off(
    intake: Intake, task: Task, error: OSError | WorkerCrashed, final: bool
) -> bool:
    crashed = isinstance(error, WorkerCrashed)
    cause = str(getattr(error, "strerror", None) or error)
    task.failures += 1
    hopeless = task.failures >= (FEW_FAILURES if crashed or final else MOST_STORAGE_FAILURES)
    task.storage_failed = not crashed and not hopeless
    if hopeless:
        intake.refuse(task, Unreadable(cause), final)
    elif task.failures == 1:
        log.warning("%s: %s; trying again", task.found.path, cause)
    if not final:
        task.not_before = intake.clock() + min(2 ** (task.failures - 1), LONGEST_BACK_OFF)
    # Storage can mend without the file changing; a file that kills workers cannot.
    return hopeless and (crashed or final)
