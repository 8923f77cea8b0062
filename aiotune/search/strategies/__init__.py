"""The search strategies. `aiotune.search.registry` gives them their names."""
