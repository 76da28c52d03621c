"""Runs an attempt's state machine (`core/attempt/`), and the tasks that carry out what it decides."""
