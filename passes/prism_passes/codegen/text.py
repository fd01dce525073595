"""Any text as a part of MLIR."""


def quoted(text: str) -> str:
    """An MLIR string literal in which any text is inert."""
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:02X}" for b in text.encode(errors="replace")) + '"'
