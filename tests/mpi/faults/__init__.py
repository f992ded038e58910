"""Faults, limits and large jobs: each must end in delivery, or in an error that explains itself."""
