"""One learner for each family of methods. It turns a batch into micro-batches, a loss and metrics."""
