"""The runner that measures on this machine. Start at `runner.LocalRunner.measure`."""
