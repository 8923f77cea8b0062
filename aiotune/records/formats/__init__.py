"""Other tools' files of results, a module for each. `detect` tells which format a file is in."""
