"""Other tools' files of results, a module for each. `recognition` tells which one a file is."""
