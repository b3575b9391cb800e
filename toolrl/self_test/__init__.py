"""`toolrl doctor --self-test`: real, tiny training runs through every path that this machine has."""
