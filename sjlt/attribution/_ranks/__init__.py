"""Several processes on one job, with a model that is replicated or sharded."""
