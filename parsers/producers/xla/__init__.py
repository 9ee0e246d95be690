"""XLA's profiler, as JAX and TensorFlow 2 use it: .xplane.pb and its JSON export."""
