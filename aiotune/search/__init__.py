"""Ask/tell strategies and the cost model. They do no I/O, and run in the search worker."""
