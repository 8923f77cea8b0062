"""Where candidates are measured: `local`, `replay` and `dask`, behind `protocol.py`."""
