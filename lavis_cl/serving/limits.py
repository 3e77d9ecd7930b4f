"""The most that the server takes. A request for more gets an error, and a higher `max_tokens` is lowered."""

MAX_REQUEST_BYTES = 25_000_000  # Bytes of a request.
UPLOAD_SECONDS = 60  # Seconds in which it must arrive.
MAX_OPEN_REQUESTS = 128  # Requests that are being received, are waiting or are being answered.
MAX_PIXELS = 51_000_000  # Pixels in all images of a request. That is more than a 50-megapixel phone's photo has.
MAX_SIDE = 10_000  # Pixels on a side, which several images share. A processor may pad an image to a square.
MAX_ASPECT_RATIO = 100  # The ratio of an image's sides, since a processor may enlarge the shorter one.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Image formats. For some others, Pillow would start a program.
MAX_CHAT_TOKENS = 4096  # Tokens in an answer of a Hugging Face model.
MAX_PHRASE_TOKENS = 256  # The same for the other backbones, which may set memory aside for all of them at the start.
