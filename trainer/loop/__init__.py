"""The parts that the epoch loop drives: collecting, evaluating, reporting, saving and resuming."""
