"""How a circuit's gates are laid out, for the kernels and for the compiler of rules."""

FAN_IN = 8  # a wider AND is a tree of gates
FALSE, TRUE = 0, 1  # as literals: fact 0 is never set
