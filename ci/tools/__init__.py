"""What ci/suite and ci/mpi4py are made of."""
