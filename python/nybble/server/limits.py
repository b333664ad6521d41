"""What one request may ask of the server. docs/serving.md lists these."""

BODY_BYTES = 8 << 20
BODY_SECONDS = 60
NESTING = 64
CHOICES = 128  # Prompts times `n`.
STOP_STRINGS = 32
STOP_STRING_CHARACTERS = 256
GRAMMAR_CHARACTERS = 256 << 10
UNREAD_BYTES = 1 << 20  # Of a stream, beyond what the kernel buffers.
