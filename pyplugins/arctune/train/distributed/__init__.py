"""Training with the classes spread over the ranks of an MPI job."""
