"""The sizes past which input is refused. docs/data.md states each of them."""

MAX_ROWS = 2**31 - 1
MAX_FEATURES = 2**20
MAX_LABEL_CHARACTERS = 1000
MAX_TEXT_CHARACTERS = 2**20
MAX_LINE_CHARACTERS = 2**25
MAX_IMAGE_PIXELS = 2**27
MAX_IMAGE_SIDE = 4096

# How much of a file a reader holds at once.
CHUNK_BYTES = 2**22
