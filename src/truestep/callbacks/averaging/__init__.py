"""The parts that the weight-averaging callbacks are built from."""
