"""One attempt on one node, as a pure state machine. `machine.py` changes it, and `state.py` answers questions."""
