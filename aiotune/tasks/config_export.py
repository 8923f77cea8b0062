from aiotune.tasks.c.builder import c_header as c_header
from aiotune.tasks.task import KnobTask

require_valid_config = KnobTask._require_valid
