"""Tasks that are described by data and not by Python: TOML task files, and T1 files."""
