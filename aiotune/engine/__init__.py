"""The part of the tuner that runs on the caller's event loop: budgets, scheduling and events.

`engine.py` starts a run, `run.py` is the caller's handle on it, and `job.py` holds its stages.
`control.py` is the interface that aiotune.web uses.
To follow one candidate from `ask` to its record, read these in order:

1. `tuning_loop.py` picks a task, and takes the candidate through the other four.
2. `search_client.py` asks the search worker for a config.
3. `runners/local/runner.py` has it built, checked and timed, which gives a `Trial`.
4. `task_state.py` adds the trial to the task's state.
5. `record_writer.py` appends it to the records, then emits `TrialFinished`.
"""
