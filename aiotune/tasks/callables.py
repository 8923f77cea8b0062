from aiotune.tasks.task import require_parameters as require_parameters
