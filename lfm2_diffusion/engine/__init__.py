"""Loading, the queue, continuous batching and prefix caching, on the one thread that owns the model."""
