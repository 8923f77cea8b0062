"""The append-only log of trials, and all that reads it. docs/records.md has the format.

`record` is a line, `log` a folder of files, `reducer` the rule that folds records into state, and
`index` what each file holds. `best` serves winners, and `dispatch` a few variants for any workload.
The other modules import and export.
"""
