"""Each command's flags. They import nothing heavy, so that `--help` is quick."""

DEFAULT_RECORDS = "tuning"
TASK_FILE = "a Python file with a `tasks` variable, or an ONNX or .pt2 model"
