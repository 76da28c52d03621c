"""How a state is written down: a tree of plain values, and a table of its tensors."""
