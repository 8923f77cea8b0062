from aiotune.ui.report import History as History
from aiotune.ui.report import summarize_leader as summarize_leader
