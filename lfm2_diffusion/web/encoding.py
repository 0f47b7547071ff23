"""JSON for the streams, which write once a step and so share the GIL with the model."""

from pydantic_core import to_json

# Legal inside a JSON string, but line ends to str.splitlines, which clients split streams with.
LINE_SEPARATORS = {character.encode(): f"\\u{ord(character):04x}".encode() for character in "\x85\u2028\u2029"}


def json_line(value: object) -> bytes:
    line = to_json(value, inf_nan_mode="null")
    if not line.isascii():
        for separator, escape in LINE_SEPARATORS.items():
            line = line.replace(separator, escape)
    return line + b"\n"
