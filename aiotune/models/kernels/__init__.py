"""The algorithms that compute layers, with their estimates and references. No TVM is used."""
