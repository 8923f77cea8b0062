from aiotune.ui.view_model import WinnerSummary as WinnerSummary
