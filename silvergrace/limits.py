"""How large a request, a rule or a formula may be. docs/requests.md has the table.

Scripted code reads these as `limits.NAME`, as TorchScript takes a constant from a module but not from a global.
"""

MAX_JSON_BYTES = 8 * 2**20  # of one request or a config, once it is unzipped
MAX_K = 16_384
MAX_IDS = 1_000_000  # in each of a request's lists of ids
MAX_FIELDS = 256
MAX_USER_VALUES = 100_000
MAX_WIDTH = 8192  # of a vector
MAX_PROMPT = 16_384  # tokens

MAX_NAME = 256  # characters of an attribute's name, which each of its values is looked up under
MAX_TEXT = 65_536  # characters of one id, value or token
MAX_ACCENTS = 30  # in a row, as in Unicode's stream-safe text: normalising takes time by the square of their number

MAX_RULE = 8_000_000  # characters
MAX_DEPTH = 32
MAX_TESTS = 1_000
MAX_CIRCLES = 10_000  # in targeting, beside its other tests. In a filter they count as tests.
MAX_VALUES = 100_000
MAX_TOKENS = 400_000  # the lexer stops here, so that a rule far past the limits above is refused as soon

EARTH_KM = 6371.0088  # its mean radius
EARTH_UNITS = 2**29  # and the same in the units of a point

MAX_FORMULA = 2000  # characters
MAX_STEPS = 200

BATCH = 64  # requests that the device is given at once
WARMED_K = 1024  # up to which every size of batch is warmed, by default
