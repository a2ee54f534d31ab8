"""The layout of a compiled filter, which the host writes and the Bloom index runs.

A program is int32: its own length, and then instructions. A length under 2, such as the padding -1, passes everything.
An instruction makes a word of verdicts and joins it to the top of a stack. It starts with OP and JOIN, and POP ends
there. A test has a whole header and then its operands: exact planes, Bloom signatures, and sorted codes.

Constants are read as `bloom_program.NAME`, since TorchScript reads a module's attributes but no globals.
"""

# What OP can be.
PLANES = 0  # on an exact plane; or on every plane of a signature and, if codes follow, found among them
INTERVAL = 1  # the cell is a code from LOW to HIGH, in a column that holds no lists
SEARCH = 2  # some code of the cell is from LOW to HIGH and, if codes follow, among them
POP = 3  # takes the top off the stack
# The cells of COLUMN and of the next two are a point's x, y and z. x is from LOW to HIGH, and the point is in the
# circle whose centre and radius follow as four codes.
CIRCLE = 4

# What JOIN can be.
PUSH = 0
AND = 1
OR = 2

# The fields of a header.
OP = 0
JOIN = 1
KNOWN = 2  # -1, or for a negated test the plane of the items for which a miss means false, not unknown
COLUMN = 3
EXACT = 4  # how many exact planes follow,
SIGNATURES = 5  # how many signatures, of one plane for each hash,
CODES = 6  # and how many codes
LOW = 7
HIGH = 8
HEADER = 9
POP_SIZE = 2

# With the deeper operand first and tests joined without a push, it takes 2 ** d tests to fill a stack of d.
STACK = 9
