"""Access to the metadata of a PNG without decoding it. Pillow decodes the pixels, since metadata may follow them."""

import io

_FIRST_CHUNK_OFFSET = 8
_HEADER_END_OFFSET = 33  # the end of the IHDR chunk
_CHUNK_OVERHEAD_BYTES = 12  # the length, the type and the checksum
_METADATA_CHUNK_TYPES = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")


def extract_png_metadata(content: bytes) -> bytes | None:
    """Returns a 1×1 PNG with the EXIF and text chunks of the intact PNG `content`, or None if it has none."""
    from PIL import Image

    chunks, start = [], _FIRST_CHUNK_OFFSET
    while (chunk_type := content[start + 4 : start + 8]) not in (b"IEND", b""):
        end = start + int.from_bytes(content[start : start + 4]) + _CHUNK_OVERHEAD_BYTES
        if chunk_type in _METADATA_CHUNK_TYPES:
            chunks.append(content[start:end])
        start = end
    if not chunks:
        return None
    Image.new("L", (1, 1)).save(stream := io.BytesIO(), "PNG")
    template = stream.getvalue()
    return b"".join([template[:_HEADER_END_OFFSET], *chunks, template[_HEADER_END_OFFSET:]])
