"""Turns bytes into text."""

ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # the last takes any bytes


def decode_header(content: bytes) -> str:
    """For PLY, PCD and LAS, whose standards ask for ASCII. A stray byte stays visible, as an escape."""
    return content.decode("utf-8-sig", errors="backslashreplace")


def decode_text(content: bytes) -> str:
    from charset_normalizer import from_bytes

    # Rows of numbers hold no language to judge by. With a sample of one character, the library goes by the
    # byte-order mark and by which encodings are valid.
    matches = from_bytes(
        content, steps=1, chunk_size=1, threshold=1e9, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    return str(matches.best())
