"""How each kind of graph node becomes steps."""
