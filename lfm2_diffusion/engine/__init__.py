"""Loading, calibration, the queue and the thread that owns the model."""
