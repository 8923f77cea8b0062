from aiotune.ui.progress import ProgressState as ProgressState
