"""The typed graph of a model, and the passes that turn it into a program. No TVM is used."""
